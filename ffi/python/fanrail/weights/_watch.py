"""Notices that PyTorch tensors have changed, or that an optimizer is about to change them."""

from __future__ import annotations

import functools
import importlib
import operator
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from fanrail._fanrail import scan_numbers
from fanrail._values import is_tensor
from fanrail.weights import _dtensor, _tensors

#: A look stays fresh for this many times as long as it took.
_FRESH_LOOKS = 10

_counter = operator.attrgetter("_version")
_watches: weakref.WeakSet[Watch] = weakref.WeakSet()
os.register_at_fork(after_in_child=_watches.clear)


class Watch:
    def __init__(self, tensors: list[Any], storages: list[Any], addresses: bytes) -> None:
        self._storages, self._addresses = storages, addresses
        self._tensors = tensors
        self._counters = b""
        self._fresh_until = 0.0
        self._on_step: Callable[[], None] = lambda: None

    def start(self, on_step: Callable[[], None]) -> None:
        """`on_step` is called before an optimizer changes the tensors. A counter rises only once
        its operation has ended, and a fused optimizer's never does.
        """
        began = time.monotonic()
        try:
            self._counters = scan_numbers(_counter, self._tensors)
        except RuntimeError:
            # A tensor that was made for inference has no counter.
            self._tensors = [it for it in self._tensors if not it.is_inference()]
            self._counters = scan_numbers(_counter, self._tensors)
        self._looked_since(began)
        _install_hook()
        self._on_step = on_step
        _watches.add(self)

    def _looked_since(self, began: float) -> None:
        now = time.monotonic()
        self._fresh_until = now + _FRESH_LOOKS * (now - began)

    @property
    def is_fresh(self) -> bool:
        """Whether the last look is so recent that another would mostly be a delay."""
        return time.monotonic() < self._fresh_until

    def has_changed(self) -> bool:
        began = time.monotonic()
        answer = (
            scan_numbers(_counter, self._tensors) != self._counters
            or _tensors.addresses_of(self._storages) != self._addresses
        )
        self._looked_since(began)
        return answer

    def stop(self) -> None:
        _watches.discard(self)

    def before_step(self, addresses: set[int]) -> None:
        if not addresses.isdisjoint(memoryview(self._addresses).cast("Q")):
            self._on_step()


def _before_step(optimizer: Any, *_: object) -> None:
    if watches := list(_watches):
        parameters, _splits = _dtensor.unwrap(
            [it for group in optimizer.param_groups for it in group["params"]]
        )
        torch = sys.modules["torch"]
        addresses = {
            it.untyped_storage().data_ptr()
            for it in parameters
            if is_tensor(it)
            and it.layout is torch.strided
            and type(it).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        }
        for watch in watches:
            watch.before_step(addresses)


@functools.cache
def _install_hook() -> None:
    """It stays, because a step fails if a hook is removed while the hooks run."""
    importlib.import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(_before_step)
