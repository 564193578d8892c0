"""Turns other libraries' objects into forms that the native module reads."""

from __future__ import annotations

import array as array_module
import ctypes
import ipaddress
import operator
import os
import re
import sys
from typing import Any

from fanrail import _values
from fanrail._errors import InvalidArgumentError
from fanrail._keep import keep

_DLPACK_CUDA = 2
_FIELD_NAME = re.compile(r":[^:]*:")


def integer(value: Any) -> int:
    """Like `operator.index`, but refuses truth values, so that a mask is never read as indices."""
    if isinstance(value, bool) or "bool" in type(value).__name__ or _is_torch_bool(value):
        raise TypeError("expected an integer, not a bool")
    return operator.index(value)


def _is_torch_bool(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and getattr(value, "dtype", None) is torch.bool


def setting(name: str, value: object) -> str:
    """A setting's value as its `FANRAIL_*` variable would spell it."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, list | tuple | range):
        return ",".join(setting(name, item) for item in value)
    is_number = hasattr(value, "__float__")
    if is_number or isinstance(value, str | ipaddress.IPv4Address | ipaddress.IPv6Address):
        return value if isinstance(value, str) else str(value)
    raise TypeError(f"setting {name!r} cannot be of type {type(value).__name__}")


def inspect_class(kind: type) -> tuple[int, object]:
    """The size of its objects, and its table of DLPack's C functions if it has one."""
    # This is `type`'s own descriptor, which no metaclass can override.
    size = vars(type)["__basicsize__"].__get__(kind)
    return size, getattr(kind, "__dlpack_c_exchange_api__", None)


def export_integers(array: Any, name: str) -> tuple[object, object]:
    """Like `export`, but refuses raw bytes, whose integers could be of any width."""
    exported = export(array)
    view = exported[0]
    if isinstance(view, memoryview) and view.itemsize == 1 and not _has_byte_elements(view):
        raise TypeError(
            f"{name} must hold integers, and this {type(array).__name__} holds raw bytes. Give "
            'their type, as in `numpy.frombuffer(data, "int64")` or `memoryview(data).cast("q")`'
        )
    return exported


def _has_byte_elements(view: memoryview) -> bool:
    """Whether a view of single bytes shows the elements of a typed array."""
    exporter = view.obj
    is_typed = isinstance(exporter, array_module.array | ctypes.Array) or hasattr(exporter, "dtype")
    is_text = isinstance(exporter, bytes) or view.format.endswith("c")
    return is_typed and not is_text and memoryview(exporter).itemsize == 1


def export_kept(array: Any) -> tuple[object, ...]:
    """Like `export`, for memory that is still used after the caller has got control back."""
    return *export(array), keep(array)


def export(array: Any) -> tuple[object, object]:
    """Returns a description of the array's memory, and the array.

    The description is a memoryview, a DLPack capsule, or the fields of an array interface.
    """
    _values.check(array)
    refusal: Exception | None = None
    for protocol in (_tensor,) if _values.is_tensor(array) else (_buffer, _dlpack, _interface):
        try:
            description = protocol(array)
        except InvalidArgumentError:
            raise
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            # The next protocol may know an element type that this one does not.
            refusal = error.with_traceback(None)
            continue
        if description is not None:
            return description, array
    kind = type(array).__name__
    if refusal is None:
        raise TypeError(f"expected an array or bytes, not {kind}")
    raise InvalidArgumentError(f"this {kind} does not lend its memory: {refusal}")


def _tensor(tensor: Any) -> object:
    """`Tensor.__dlpack__` is slow, and refuses tensors that need gradients or another GPU."""
    torch = sys.modules["torch"]
    # The capsule holds this new tensor, whose storage stays even if `tensor.data` is replaced.
    tensor = tensor.detach()
    if tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.view(torch.uint8)  # DLPack has had 8-bit floats only since 1.1.
    return torch.utils.dlpack.to_dlpack(tensor)


def _buffer(array: Any) -> memoryview | None:
    try:
        view = memoryview(array)
    except TypeError:
        return None
    if "O" in view.format and "O" in _FIELD_NAME.sub("", view.format):
        raise InvalidArgumentError("the array holds Python objects")
    return view


def _dlpack(array: Any) -> object:
    if not hasattr(array, "__dlpack__"):
        return None
    # Only the address is wanted, so no stream need wait for another.
    stream = {"stream": -1} if array.__dlpack_device__()[0] == _DLPACK_CUDA else {}
    try:
        return array.__dlpack__(max_version=(1, 0), copy=False, **stream)
    except TypeError:
        return array.__dlpack__(**stream)


def _interface(array: Any) -> object:
    """NumPy's own interface covers the types that have no buffer format, such as bfloat16."""
    for name, is_on_host in ("__cuda_array_interface__", False), ("__array_interface__", True):
        fields = getattr(array, name, None)
        if fields is None or not isinstance(fields.get("data"), tuple):
            continue
        element = re.match(r".[^OTU](\d+)", fields["typestr"])
        holds_objects = getattr(getattr(array, "dtype", None), "hasobject", False)
        if element is None or holds_objects or fields.get("mask") is not None:
            raise InvalidArgumentError("the array is masked, or its elements are not plain data")
        address, is_read_only = fields["data"]
        shape, strides = fields["shape"], fields.get("strides")
        return address or 0, int(element[1]), shape, strides, bool(is_read_only), is_on_host
    return None
