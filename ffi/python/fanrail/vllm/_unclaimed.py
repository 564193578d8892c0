"""Bounds the blocks that prefill holds for prompts that no decode server has claimed."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence


class Unclaimed:
    """The blocks of such prompts by key, oldest first. A block that prompts share counts once."""

    def __init__(self, max_blocks: int) -> None:
        self.max_blocks = max_blocks
        self._blocks: dict[str, frozenset[int]] = {}
        self._holders: Counter[int] = Counter()
        #: Prompts that `_holders` still counts, until the next call of `pop_excess`.
        self._discarded: list[frozenset[int]] = []

    def add(self, key: str, blocks: Sequence[int]) -> None:
        self._blocks[key] = frozenset(blocks)
        self._holders.update(self._blocks[key])

    def discard(self, key: str) -> None:
        """Takes constant time, because a write is about to start."""
        if key in self._blocks:
            self._discarded.append(self._blocks.pop(key))

    def _count_discarded(self) -> None:
        discarded, self._discarded = self._discarded, []
        for block in itertools.chain(*discarded):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]

    def pop_excess(self) -> list[str]:
        """Removes the oldest keys until the limit holds, and returns them.

        The oldest prompt's own blocks are not counted. So however long a prompt is, its claim has
        the time that prefill needs to fill `max_blocks` more.
        """
        excess = []
        while self._blocks:
            self._count_discarded()
            key, blocks = next(iter(self._blocks.items()))
            if len(self._holders) - len(blocks) <= self.max_blocks:
                break
            self.discard(key)
            excess.append(key)
        return excess
