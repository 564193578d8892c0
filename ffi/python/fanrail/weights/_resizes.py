"""Tells of a PyTorch storage's resize before it happens. That is how FSDP frees a tensor.

Looking afterwards is not enough. No version counter rises, and a storage that is freed and
allocated again often has its old address.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from typing import Any, Protocol


class Listener(Protocol):
    def before_resize(self, storage: int) -> None:
        """Called for every storage of the process, with its `identity`."""


_listeners: weakref.WeakValueDictionary[int, Listener] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_listeners.clear)


def identity(storage: Any) -> int:
    return int(storage._cdata)


def listen(listener: Listener) -> None:
    """For as long as the listener lives."""
    _install_hook()
    _listeners[id(listener)] = listener


@functools.cache
def _install_hook() -> None:
    """PyTorch has no hook for this, so the method is wrapped."""
    storages = sys.modules["torch"].UntypedStorage
    resize = storages.resize_

    @functools.wraps(resize)
    def resize_(self: Any, size: int) -> Any:
        if self.resizable():
            # Unlike iteration, `valuerefs` is safe while another thread adds a listener.
            for reference in _listeners.valuerefs():
                if (listener := reference()) is not None:
                    listener.before_resize(identity(self))
        return resize(self, size)

    storages.resize_ = resize_
