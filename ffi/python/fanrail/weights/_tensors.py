"""All that depends on whether a tensor is NumPy's or PyTorch's."""

from __future__ import annotations

import functools
import importlib
import re
import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from fanrail._errors import InvalidArgumentError
from fanrail._fanrail import scan_numbers
from fanrail._slices import Shape
from fanrail._values import check, is_tensor
from fanrail.weights._manifest import Library, TensorInfo


def _is_plain(dtype: Any) -> bool:
    """Whether its name says all about it. The floats of ml_dtypes are of kind V."""
    is_number = dtype.kind in "biufc" or (dtype.kind == "V" and dtype.isbuiltin == 2)
    return bool(is_number and dtype.isnative)


@functools.lru_cache(4096)
def info_of(shape: Shape, dtype: Any, library: Library) -> TensorInfo:
    name = str(dtype).removeprefix("torch.") if library == "torch" else dtype.name
    return TensorInfo(shape, name, dtype.itemsize, library)


def inspect(name: str, tensor: Any) -> TensorInfo:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name is text, not {type(name).__name__}")
    check(tensor, repr(name), will_resolve=True)
    if is_tensor(tensor):
        return info_of(tuple(tensor.shape), tensor.dtype, "torch")
    if not isinstance(tensor, getattr(sys.modules.get("numpy"), "ndarray", ())):
        raise TypeError(f"{name!r} is a {type(tensor).__name__}, not an array or a tensor")
    array: Any = tensor
    if not _is_plain(array.dtype):
        raise InvalidArgumentError(f"{name!r} holds {array.dtype}, not numbers in native order")
    return info_of(array.shape, array.dtype, "numpy")


def library_of(tensor: Any) -> Library:
    return "torch" if is_tensor(tensor) else "numpy"


def device_of(tensor: Any) -> str:
    return str(tensor.device) if is_tensor(tensor) and tensor.is_cuda else "host"


def address(tensor: Any) -> int:
    return int(tensor.data_ptr() if is_tensor(tensor) else tensor.ctypes.data)


def strides(tensor: Any) -> Shape:
    """In bytes."""
    if is_tensor(tensor):
        return tuple(it * tensor.element_size() for it in tensor.stride())
    return tuple(tensor.strides)


def is_packed(tensor: Any) -> bool:
    """Whether its memory holds its values row after row."""
    if is_tensor(tensor):
        return bool(tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()))
    return bool(tensor.flags.c_contiguous)


def identity(tensor: Any) -> Hashable:
    """Equal for tensors that are tied: the same values in the same memory."""
    how = None
    if not is_packed(tensor):
        how = strides(tensor), is_tensor(tensor) and (tensor.is_conj(), tensor.is_neg())
    return address(tensor), tuple(tensor.shape), library_of(tensor), tensor.dtype, how


def owner(tensor: Any) -> Any:
    """What keeps its memory, even if a parameter's `data` is replaced."""
    return tensor.untyped_storage() if is_tensor(tensor) else tensor


def addresses_of(storages: list[Any]) -> bytes:
    """Each takes 8 bytes."""
    return scan_numbers(sys.modules["torch"].UntypedStorage.data_ptr, storages) if storages else b""


def synchronize(devices: Iterable[str]) -> None:
    """A NIC waits for no stream, and a kernel may still be using these bytes."""
    for device in set(devices) - {"host"}:
        sys.modules["torch"].cuda.synchronize(device)


def element_type(library: Library, name: str, info: TensorInfo) -> Any:
    module = sys.modules.get(library) or importlib.import_module(library)
    if library == "torch":
        dtype: Any = vars(module).get(info.dtype)
        is_known = isinstance(dtype, module.dtype)
    else:
        dtype = module.dtype(module.sctypeDict.get(info.dtype, object))
        is_known = _is_plain(dtype)
    if not is_known or dtype.itemsize != info.element_bytes:
        raise InvalidArgumentError(f"{name!r} holds {info.dtype}, which {library} does not have")
    return dtype


def parse_device(where: Any, library: Library | None) -> str:
    """It takes PyTorch's names and its `device` too, as `load_safetensors` does."""
    device = str(where).strip().lower()
    if device == "cpu":
        device = "host"
    elif device == "cuda" and (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        device = f"cuda:{torch.cuda.current_device()}"
    if not re.fullmatch(r"host|cuda:[0-9]+", device):
        raise InvalidArgumentError(f"a device is host, or a GPU such as cuda:0, not {where!r}")
    if library not in (None, "torch") and (library, device) != ("numpy", "host"):
        raise InvalidArgumentError(f"{library!r} cannot make tensors on {device}")
    return device


def allocate(library: Library, device: str, shape: Shape, dtype: Any = None) -> Any:
    """By default, of bytes."""
    module = sys.modules.get(library) or importlib.import_module(library)
    where = {"device": "cpu" if device == "host" else device} if library == "torch" else {}
    tensor = module.empty(shape, dtype=module.uint8 if dtype is None else dtype, **where)
    # A dispatch mode, such as that of fake tensors, can make a tensor without memory.
    check(tensor, "a new tensor")
    return tensor


def copy(pairs: Iterable[tuple[Any, Any]]) -> None:
    """Each pair is a target and its source."""
    later = []
    for target, source in pairs:
        if is_tensor(target):
            later.append((target, source))
        else:
            target[...] = source.cpu().numpy() if is_tensor(source) else source
    if later:
        # This mode admits every target: a parameter, and a tensor that was made for inference.
        with sys.modules["torch"].inference_mode():
            for target, source in later:
                target.copy_(source)


def clone(tensor: Any) -> Any:
    return tensor.detach().clone() if is_tensor(tensor) else tensor.copy()


def have_same_bits(target: Any, source: Any) -> bool:
    """`source` is packed. Unlike a comparison of values, this holds for NaN."""
    if not is_tensor(target):
        return bool(
            target.tobytes() == (source.cpu().numpy() if is_tensor(source) else source).tobytes()
        )
    torch = sys.modules["torch"]
    ours = target.detach().resolve_conj().resolve_neg().to(source.device).contiguous()
    return bool(torch.equal(*(it.reshape(-1).view(torch.uint8) for it in (ours, source))))


def note_change(tensors: Sequence[Any]) -> None:
    """Tells autograd, and any publisher of these PyTorch tensors, that a NIC writes to them."""
    if tensors:
        increment = sys.modules["torch"].autograd.graph.increment_version
        try:
            increment(tensors)
        except (RuntimeError, TypeError):
            # Before PyTorch 2.5 it takes one tensor, and none that was made for inference.
            for tensor in tensors:
                if not tensor.is_inference():
                    increment(tensor)
