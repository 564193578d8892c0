"""The buffer in which a rank's slices arrive, and a pull that fills it in the background."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Iterable

from fanrail import _slices
from fanrail._errors import CancelledError
from fanrail._fanrail import Engine
from fanrail.weights import _threads
from fanrail.weights._memory import Memory
from fanrail.weights._plan import Block
from fanrail.weights._receiver import Pull, Receiver
from fanrail.weights.vllm._needs import Needs


class Staging:
    """A `Landing` that has each slice in the checkpoint's own type and layout."""

    def __init__(self, engine: Engine, needs: Needs, device: str) -> None:
        self._engine, self.needs, self._device = engine, needs, device
        self.slots = needs.slots

    @functools.cached_property
    def memory(self) -> Memory:
        blanks = [
            self.needs.blank(it.names[0], _slices.shape_of(it.selection)) for it in self.slots
        ]
        return Memory(self._engine, blanks, copied=range(len(blanks)), device=self._device)

    def begin(self, block: Block) -> None:
        pass

    def finish(self) -> None:
        pass

    def watch(self) -> None:
        """Nothing but a pull writes to it."""


class Arrival:
    """Runs a pull on a thread, and tells which slots are whole."""

    def __init__(self, receiver: Receiver, pull: Pull) -> None:
        self._changed = threading.Condition()
        #: The elements that each slot still lacks.
        self._lacking: dict[int, int] = collections.Counter()
        for block in pull.plan.blocks:
            for cell in block.cells:
                self._lacking[cell.slot] += _slices.volume(cell.box)
        self._has_ended = self._is_cancelled = False
        self._error: BaseException | None = None
        _threads.start(lambda: self._run(receiver, pull))

    def _run(self, receiver: Receiver, pull: Pull) -> None:
        try:
            receiver.run(pull, self._on_progress, self._on_block)
        except BaseException as error:  # noqa: BLE001 (raised by `check`)
            self._error = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _on_progress(self, *_: int) -> None:
        if self._is_cancelled:
            raise CancelledError("the update has failed elsewhere")

    def _on_block(self, block: Block) -> None:
        with self._changed:
            for cell in block.cells:
                self._lacking[cell.slot] -= _slices.volume(cell.box)
            self._changed.notify_all()

    def wait(self, slots: Iterable[int]) -> None:
        """Until they are whole, or the pull has ended."""
        with self._changed:
            for slot in slots:
                while self._lacking[slot] and not self._has_ended:
                    self._changed.wait()

    def join(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._has_ended)

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def cancel(self) -> None:
        """Once it returns, nothing more is written."""
        self._is_cancelled = True
        self.join()
