"""Keeps an array's host memory allocated. A reference to the array is not enough for that, since
PyTorch and NumPy can both free the memory of an array that is still alive.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from fanrail._values import is_tensor


def keep(array: Any) -> object:
    """While the result lives, the memory that the array has now stays, or freeing it raises."""
    ndarray: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    while isinstance(array, ndarray) and array.base is not None:
        array = array.base
    if isinstance(array, ndarray):
        # Even with `refcheck=False`, NumPy does not resize an array that has a weak reference.
        return weakref.ref(array)
    if is_tensor(array):
        return _keep_storage(array.untyped_storage()) if array.is_cpu else None
    try:
        # `ndarray(buffer=...)` holds no export, so nothing else stops an `mmap` from closing.
        return memoryview(array)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return None


def _keep_storage(storage: Any) -> object:
    torch = sys.modules["torch"]
    tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    # PyTorch finds its records of shared and of pinned memory by the deleter, so those keep theirs.
    if (share := _sharer()) and not (storage.is_shared() or tensor.is_pinned()):
        return share(storage)
    with contextlib.suppress(RuntimeError):  # NumPy may not be installed.
        tensor.numpy()  # This marks the storage as not resizable.
    return storage


class _Storage(ctypes.Structure):
    """`c10::Storage`. C++ returns it through memory, and the padding makes C do the same."""

    _fields_ = (("impl", ctypes.c_void_p), ("padding", ctypes.c_void_p * 2))


@functools.cache
def _sharer() -> Callable[[Any], object] | None:
    """A function that makes a second owner of a storage's memory. PyTorch has had one since 2.1,
    in `c10/core/RefcountedDeleter.h`, but does not offer it to Python.
    """
    library = ctypes.PyDLL(sys.modules["torch"]._C.__file__)
    try:
        share = library["_ZN3c1035newStorageImplFromRefcountedDataPtrERKNS_7StorageE"]
        wrap = library["_Z15THPStorage_WrapN3c107StorageE"]
    except AttributeError:
        return None
    share.argtypes = wrap.argtypes = (ctypes.POINTER(_Storage),)
    share.restype, wrap.restype = _Storage, ctypes.py_object
    # `wrap` moves the new storage into its Python object, so there is nothing left to destroy.
    return lambda storage: wrap(share(_Storage(storage._cdata)))
