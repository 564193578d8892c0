"""What a source tells its readers, in three published regions.

- The *header* is JSON under a name that readers know. It names the version and the other regions.
- The *index* is JSON too. It says where each piece of each tensor is, and outlasts a version.
- The *status* changes while it is published, and is withdrawn with its version. Bytes that were
  read before a successful read of the status are that version's.

A source that watches its tensors must look at them first. So its readers get the status by a
request, whose topic is the status's name. They also ask before they read, so that they never read
memory that has been freed since it was published.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import operator
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from fanrail import _slices
from fanrail._errors import InvalidArgumentError, LimitExceededError
from fanrail._slices import Box, Selection, Shape

MANIFEST_BYTES = 64 << 20
_FORMAT = 2

# The status has a byte that says whether the source has all its pieces, and one that says whether
# it watches its tensors for changes. Then comes a byte for each block of its plan.
IS_COMPLETE, IS_WATCHED, BLOCKS = 0, 1, 8

#: The bits of a block's byte.
CLAIMED, ARRIVED = 1, 2

#: What a request for the status says. Only one that comes after reading vouches for any bytes.
BEFORE_READING, AFTER_READING = b"before", b""

#: How long a source's Python may take to answer such a request.
ANSWER_S = 60.0

Library = Literal["numpy", "torch"]


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """One tensor. `dtype` is a name such as "bfloat16", and `library` is its publisher's."""

    shape: tuple[int, ...]
    dtype: str
    element_bytes: int
    library: Library

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.element_bytes


@dataclass(frozen=True, slots=True)
class Manifest:
    """What is published. Treat its names as untrusted text."""

    version: str
    tensors: Mapping[str, TensorInfo]


class Version(NamedTuple):
    """`repeat` counts how often the name had been published just before. `stamp` is the time."""

    name: str
    repeat: int
    stamp: int


@dataclass(frozen=True, slots=True)
class Header:
    version: Version
    #: Both are 0 for a replica that serves the version on.
    rank: int
    ranks: int
    #: As the status said at first.
    is_watched: bool
    #: The digests of the index, and of the plan by which a replica pulls.
    digest: str
    plan: str
    #: The names of regions.
    index: str
    status: str
    regions: list[str]


class Piece(NamedTuple):
    """A box of a tensor. It lies in an array of shape `frame`, and starts at byte `offset`."""

    box: Box
    frame: Shape
    region: int
    offset: int


@dataclass(frozen=True, slots=True)
class Catalog:
    """`ties` leads from a tensor to the first name, in sorted order, that shares its memory."""

    tensors: dict[str, TensorInfo]
    ties: dict[str, str]


@dataclass(frozen=True, slots=True)
class Index:
    catalog: Catalog
    pieces: dict[str, list[Piece]]
    region_sizes: list[int]


def name_of(version: Any) -> str:
    """A step that is counted in a tensor has the name of its number."""
    try:
        return str(operator.index(version))
    except TypeError:
        return str(version)


def header_name(model: str) -> str:
    return f"weights/{model}"


def digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:32]


def check_size(size: int) -> None:
    if size > MANIFEST_BYTES:
        raise LimitExceededError(
            f"a manifest of {size} bytes is over the limit of {MANIFEST_BYTES}"
        )


def pieces_of(selection: Selection, element_bytes: int, region: int, offset: int) -> list[Piece]:
    """The pieces of a selection that is packed at an offset."""
    frame = _slices.shape_of(selection)
    return [
        Piece(box, frame, region, offset + first * element_bytes)
        for box, first in _slices.boxes(selection)
    ]


def _encode(fields: dict[str, Any]) -> bytes:
    text = json.dumps({"format": _FORMAT} | fields, separators=(",", ":")).encode()
    check_size(len(text))
    return text


def encode_header(header: Header) -> bytes:
    fields = {it.name: getattr(header, it.name) for it in dataclasses.fields(header)}
    return _encode(fields | {"version": header.version._asdict()})


def encode_index(index: Index) -> bytes:
    """Many tensors share a type and a box, so those are listed once and then numbered."""
    types: dict[TensorInfo, int] = {}
    boxes: dict[tuple[Box, Shape], int] = {}
    tensors = {
        name: [
            types.setdefault(info, len(types)),
            *(
                (boxes.setdefault((it.box, it.frame), len(boxes)), it.region, it.offset)
                for it in index.pieces.get(name, ())
            ),
        ]
        for name, info in index.catalog.tensors.items()
    }
    return _encode(
        {
            "region_sizes": index.region_sizes,
            "types": list(map(dataclasses.asdict, types)),
            "boxes": [{"box": box, "frame": frame} for box, frame in boxes],
            "tensors": tensors,
            "ties": index.catalog.ties,
        }
    )


@contextlib.contextmanager
def _decoding(text: bytes) -> Iterator[Any]:
    """Keys that the caller does not know are a later release's additions."""
    try:
        whole = json.loads(text)
        if whole["format"] != _FORMAT:
            raise ValueError(f"it has format {whole['format']!r:.20}, and we read {_FORMAT}")
        yield whole
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"cannot read the weights manifest: {error!s:.200}") from None


def _count(number: Any) -> int:
    if type(number) is not int or not 0 <= number < 1 << 63:
        raise ValueError(f"{number!r:.20} is no count")
    return number


def decode_header(text: bytes) -> Header:
    with _decoding(text) as whole:
        version, rank, ranks = whole["version"], _count(whole["rank"]), _count(whole["ranks"])
        if rank >= max(ranks, 1):
            raise ValueError(f"there is no rank {rank} of {ranks}")
        return Header(
            Version(str(version["name"]), _count(version["repeat"]), _count(version["stamp"])),
            rank,
            ranks,
            bool(whole["is_watched"]),
            regions=list(map(str, whole["regions"])),
            **{it: str(whole[it]) for it in ("digest", "plan", "index", "status")},
        )


def _tensor_info(shape: Any, dtype: Any, element_bytes: Any, library: Any, **_: Any) -> TensorInfo:
    is_known = re.fullmatch(r"[a-z0-9_]{1,32}", dtype) and library in ("numpy", "torch")
    if not (is_known and _count(element_bytes) and len(shape) <= 32):
        raise ValueError("a tensor is malformed")
    return TensorInfo(tuple(map(_count, shape)), dtype, element_bytes, library)


def decode_index(text: bytes) -> Index:
    with _decoding(text) as whole:
        sizes = list(map(_count, whole["region_sizes"]))
        types = [_tensor_info(**it) for it in whole["types"]]

        @functools.cache
        def measure(kind: int, number: int) -> tuple[Box, Shape, int]:
            """A box, its frame, and the bytes from its first element to the end of its last."""
            info, fields = types[kind], whole["boxes"][_count(number)]
            box = tuple((_count(start), _count(end)) for start, end in fields["box"])
            frame, last = tuple(map(_count, fields["frame"])), 0
            for (start, end), room, length in zip(box, frame, info.shape, strict=True):
                if not start < end <= min(length, start + room):
                    raise ValueError("a piece leaves its tensor")
                last = last * room + end - start - 1
            return box, frame, (last + 1) * info.element_bytes

        tensors, pieces = {}, {}
        for name, (kind, *rows) in whole["tensors"].items():
            tensors[name], held = types[_count(kind)], []
            for number, region, offset, *_ in rows:
                box, frame, reach = measure(kind, number)
                if _count(offset) + reach > sizes[_count(region)]:
                    raise ValueError(f"a piece of {name!r} leaves its region")
                held.append(Piece(box, frame, region, offset))
            if held:
                pieces[name] = held
        ties = dict(whole["ties"].items())
        if any(tensors[name] != tensors[first] for name, first in ties.items()):
            raise ValueError("tied tensors differ")
        return Index(Catalog(tensors, ties), pieces, sizes)
