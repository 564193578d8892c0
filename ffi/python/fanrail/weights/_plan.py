"""Divides what a replica wants into blocks, each of which one source can give. It does no I/O."""

from __future__ import annotations

import array
import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fanrail import _slices
from fanrail._errors import NotFoundError
from fanrail._fanrail import Indices, Layout, Pages
from fanrail._slices import Box, Shape
from fanrail.weights import _manifest
from fanrail.weights._manifest import Index, Piece
from fanrail.weights._parts import Slot

#: The most in one block, and so between two reports of progress.
BLOCK_BYTES = 32 << 20

#: Replicas pass on whole blocks, so a small model has smaller ones, down to a size that is still
#: worth a transfer.
_FEWEST_BLOCKS, _SMALLEST_BLOCK_BYTES = 512, 256 << 10

#: The engine chooses one path for a transfer, so rows below this size get blocks of their own.
_SHORT_ROW_BYTES = 16 << 10


class Cell(NamedTuple):
    """A box of a slot. It lies inside the slot's box `outer`, which starts at element `first`."""

    slot: int
    box: Box
    outer: Box
    first: int


@dataclass(eq=False)
class Block:
    #: The digests of the indexes that have every cell.
    holders: tuple[str, ...]
    cells: list[Cell] = field(default_factory=list)
    size: int = 0


#: A local region's number, a remote one's, and the layout between them.
Part = tuple[int, int, Layout]


def _partition(box: Box, held: Sequence[tuple[str, Box]]) -> list[tuple[Box, tuple[str, ...]]]:
    """Cuts a box at every edge of a held one, and gives each part's holders."""
    overlaps = []
    for holder, theirs in held:
        common = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, theirs, strict=True)]
        if all(start < end for start, end in common):
            overlaps.append((holder, common))
    edges = [
        sorted({*ends, *(edge for _, common in overlaps for edge in common[dimension])})
        for dimension, ends in enumerate(box)
    ]
    holders: dict[Shape, dict[str, None]] = {}
    for holder, common in overlaps:
        spans = (
            range(bisect.bisect_left(cuts, start), bisect.bisect_left(cuts, end))
            for cuts, (start, end) in zip(edges, common, strict=True)
        )
        for corner in itertools.product(*spans):
            holders.setdefault(corner, {})[holder] = None
    parts = []
    for corner in itertools.product(*(range(len(it) - 1) for it in edges)):
        part = tuple((cuts[at], cuts[at + 1]) for cuts, at in zip(edges, corner, strict=True))
        parts.append((part, tuple(holders.get(corner, ()))))
        if corner not in holders:
            break
    return parts


def _split(box: Box, most: int) -> Iterator[Box]:
    """Into boxes of at most this many elements, by the outermost dimension that will do."""
    volume = _slices.volume(box)
    if volume <= most:
        yield box
        return
    at, (start, end) = next((at, it) for at, it in enumerate(box) if it[1] - it[0] > 1)
    step = max(most // (volume // (end - start)), 1)
    for first in range(start, end, step):
        yield from _split((*box[:at], (first, min(first + step, end)), *box[at + 1 :]), most)


class _Rows(NamedTuple):
    """A copy of `run` bytes in nested loops, each a count with a source and a target stride."""

    source: int
    target: int
    run: int
    loops: tuple[tuple[int, int, int], ...]


@functools.lru_cache(1 << 14)
def _rows(box: Box, element_bytes: int, *sides: tuple[Box, Shape]) -> _Rows:
    """Each side is a box that holds ours, and its frame. Offsets count from that box's start."""
    strides = [[it * element_bytes for it in _slices.strides_of(frame)] for _, frame in sides]
    source, target = (
        sum(
            (ours[0] - theirs[0]) * step
            for ours, theirs, step in zip(box, outer, steps, strict=True)
        )
        for (outer, _), steps in zip(sides, strides, strict=True)
    )
    loops = [(element_bytes, 1, 1)]
    for (start, end), *steps in reversed(list(zip(box, *strides, strict=True))):
        count, source_step, target_step = loops[-1]
        if steps == [count * source_step, count * target_step]:
            loops[-1] = count * (end - start), source_step, target_step
        elif end - start > 1:
            loops.append((end - start, steps[0], steps[1]))
    return _Rows(source, target, loops[0][0], tuple(loops[1:]))


@functools.lru_cache(256)
def _counting(count: int) -> Indices:
    return Indices(range(count))


def _pages(rows: _Rows, source: int, target: int) -> Iterator[Layout]:
    (count, source_step, target_step), *outer = rows.loops
    indices, layers = _counting(count), outer.pop(0) if outer else None
    for turn in itertools.product(*(range(it[0]) for it in outer)):
        offsets = (
            source + sum(at * it[1] for at, it in zip(turn, outer, strict=True)),
            target + sum(at * it[2] for at, it in zip(turn, outer, strict=True)),
        )
        strides = source_step, target_step
        yield Pages(rows.run, indices, indices, strides=strides, offsets=offsets, layers=layers)


def cells_of(slots: Sequence[Slot]) -> list[Cell]:
    return [
        Cell(number, box, box, first)
        for number, slot in enumerate(slots)
        for box, first in _slices.boxes(slot.selection)
    ]


class Plan:
    """Replicas that want the same from the same ranks make the same blocks, and can swap them."""

    def __init__(
        self, slots: Sequence[Slot], cells: Sequence[Cell], indexes: Mapping[str, Index]
    ) -> None:
        """Raises `NotFoundError` unless the indexes, which come by digest, have every cell."""
        self.slots = slots
        self.size = sum(_slices.volume(it.box) * slots[it.slot].info.element_bytes for it in cells)
        most = min(max(self.size // _FEWEST_BLOCKS, _SMALLEST_BLOCK_BYTES), BLOCK_BYTES)
        held: dict[str, list[tuple[str, Box, Shape]]] = {it.names[0]: [] for it in slots}
        for digest, index in indexes.items():
            for name in held.keys() & index.pieces.keys():
                held[name] += ((digest, it.box, it.frame) for it in index.pieces[name])

        @functools.cache
        def divide(
            box: Box, ours: tuple[Box, Shape], element_bytes: int, *pieces: tuple[str, Box, Shape]
        ) -> list[tuple[Box, int, tuple[tuple[str, ...], bool]]]:
            parts = _partition(box, [it[:2] for it in pieces])
            if not parts[-1][1]:
                raise LookupError(", ".join(f"{start}:{end}" for start, end in parts[-1][0]))
            found = []
            for part, holders in parts:
                theirs = next(it[1:] for it in pieces if _slices.contains(it[1], part))
                is_short = _rows(part, element_bytes, theirs, ours).run < _SHORT_ROW_BYTES
                for it in _split(part, max(most // element_bytes, 1)):
                    found.append((it, _slices.volume(it) * element_bytes, (holders, is_short)))
            return found

        self.blocks: list[Block] = []
        filling: dict[object, Block] = {}
        for number, box, outer, first in cells:
            (name, *_), info, selection = slots[number]
            try:
                parts = divide(
                    box, (outer, _slices.shape_of(selection)), info.element_bytes, *held[name]
                )
            except LookupError as gap:
                raise NotFoundError(f"no source has [{gap}] of {name!r}") from None
            for part, size, kind in parts:
                block = filling.get(kind)
                if block is None or block.size + size > most:
                    self.blocks.append(block := Block(kind[0]))
                    filling[kind] = block
                block.cells.append(Cell(number, part, outer, first))
                block.size += size
        self.blocks_of: dict[str, list[int]] = {digest: [] for digest in indexes}
        for number, block in enumerate(self.blocks):
            for holder in block.holders:
                self.blocks_of[holder].append(number)

    @functools.cached_property
    def digest(self) -> str:
        cells = [
            [(self.slots[it.slot].names[0], it.box) for it in each.cells] for each in self.blocks
        ]
        return _manifest.digest(ascii(cells).encode())


def _holder(pieces: Sequence[Piece], box: Box) -> Piece | None:
    for piece in pieces:
        if _slices.contains(piece.box, box):
            return piece
    return None


def parts_of(
    cells: Sequence[Cell],
    slots: Sequence[Slot],
    places: Mapping[int, tuple[int, int]],
    index: Index,
) -> list[Part] | None:
    """The layouts that read cells from one source to their slots' places, if it has them all."""
    parts: list[Part] = []
    ranges: dict[tuple[int, int], tuple[array.array[int], ...]] = {}
    for number, box, outer, first in cells:
        (name, *_), info, selection = slots[number]
        theirs = index.catalog.tensors.get(name)
        if theirs is None or (theirs.shape, theirs.dtype) != (info.shape, info.dtype):
            return None
        if (piece := _holder(index.pieces.get(name, ()), box)) is None:
            return None
        region, offset = places[number]
        ours = outer, _slices.shape_of(selection)
        rows = _rows(box, info.element_bytes, (piece.box, piece.frame), ours)
        source = piece.offset + rows.source
        target = offset + first * info.element_bytes + rows.target
        if rows.loops:
            parts += ((region, piece.region, it) for it in _pages(rows, source, target))
            continue
        if (columns := ranges.get((region, piece.region))) is None:
            columns = ranges[region, piece.region] = tuple(array.array("Q") for _ in range(3))
        columns[0].append(source)
        columns[1].append(target)
        columns[2].append(rows.run)
    return parts + [(*pair, Layout.segments(*columns)) for pair, columns in ranges.items()]
