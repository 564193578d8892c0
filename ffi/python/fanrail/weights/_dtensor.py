"""Finds which part of a `DTensor` this rank holds, with no communication."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Sequence
from typing import Any

from fanrail import _slices
from fanrail._errors import InvalidArgumentError
from fanrail._slices import Selection, Shape

#: What a rank outside a tensor's mesh has of it.
_NOTHING: Selection = ((),)

_shape = operator.attrgetter("shape")
_SPLIT = operator.attrgetter("placements"), operator.attrgetter("device_mesh")


def _class() -> Any:
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def is_dtensor(value: object) -> bool:
    return isinstance(value, _class())


def unwrap(values: list[Any]) -> tuple[list[Any], Sequence[object]]:
    """The plain tensors, and what stays equal while each `DTensor` is split in the same way."""
    dtensor = _class()
    if not any(issubclass(it, dtensor) for it in set(map(type, values))):
        return values, ()
    with sys.modules["torch"].no_grad():
        plain = [it.to_local() if isinstance(it, dtensor) else it for it in values]
    # Flat lists, since a tuple for each tensor would wake the garbage collector.
    wrapped = [it for it in values if isinstance(it, dtensor)]
    is_wrapped = list(map(operator.is_not, plain, values))
    lengths = list(itertools.chain.from_iterable(map(_shape, wrapped)))
    return plain, (is_wrapped, lengths, *(list(map(it, wrapped)) for it in _SPLIT))


def _chunk(start: int, end: int, rank: int, ranks: int) -> tuple[int, int]:
    """As `torch.chunk` splits: all are equally long, until the indices run out."""
    each = -((start - end) // ranks)
    return min(start + rank * each, end), min(start + (rank + 1) * each, end)


def part_of(name: str, value: Any, local_shape: Shape, whole: Selection) -> Selection:
    """What this rank's local tensor has of the selection that the whole `DTensor` stands for."""
    mesh, kept = value.device_mesh, list(whole)
    if (coordinate := mesh.get_coordinate()) is None:
        return _NOTHING
    for placement, rank, ranks in zip(value.placements, coordinate, mesh.shape, strict=True):
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise InvalidArgumentError(
                f"{name!r} is placed as {placement!r}, so its local tensor is not a part of its "
                "values. Use `redistribute()`"
            )
        runs = kept[placement.dim]
        # FSDP2 over tensor parallelism takes its chunk from each of the tensor-parallel chunks.
        length, groups = sum(map(len, runs)), int(getattr(placement, "split_factor", 1))
        spans = [_chunk(*_chunk(0, length, it, groups), rank, ranks) for it in range(groups)]
        kept[placement.dim] = _slices.take(runs, spans)
    expected = _slices.shape_of(tuple(kept))
    if expected != local_shape and not (0 in expected and 0 in local_shape):
        raise InvalidArgumentError(
            f"{name!r} has the local shape {local_shape}, but its placements give {expected}"
        )
    return tuple(kept)
