"""Tells whether tensors are still the same memory, laid out in the same way.

That is asked for every version, and of up to 700,000 tensors. So each pass over them is native, and
makes no tuples, which would wake the garbage collector.
"""

from __future__ import annotations

import itertools
import operator
import sys
from typing import Any

from fanrail._fanrail import TensorLayouts
from fanrail._values import is_tensor
from fanrail.weights import _tensors

_layout_of_array = operator.attrgetter("shape", "strides", "dtype", "flags.writeable")
_dtype = operator.attrgetter("dtype")


class Fingerprint:
    def __init__(self, tensors: list[Any]) -> None:
        self._types, self._is_torch = list(map(type, tensors)), list(map(is_tensor, tensors))
        self._is_array = [not it for it in self._is_torch]
        self._arrays = list(itertools.compress(tensors, self._is_array))
        self._layouts = list(map(_layout_of_array, self._arrays))
        # An alias keeps the storage and the shape, whatever becomes of its tensor.
        self._aliases = [it.detach() for it in itertools.compress(tensors, self._is_torch)]
        self._dtypes = list(map(_dtype, self._aliases))
        self._storages = list(map(_tensors.owner, self._aliases))
        self._addresses = _tensors.addresses_of(self._storages)
        self._native = TensorLayouts(self._aliases)

    def matches(self, tensors: list[Any]) -> bool:
        if list(map(type, tensors)) != self._types:
            return False
        if not self._arrays:
            return self._match_torch(tensors)
        arrays = list(itertools.compress(tensors, self._is_array))
        return (
            all(map(operator.is_, arrays, self._arrays))
            and all(map(operator.eq, map(_layout_of_array, arrays), self._layouts))
            and self._match_torch(list(itertools.compress(tensors, self._is_torch)))
        )

    def _match_torch(self, tensors: list[Any]) -> bool:
        if self._native.surely_match(tensors):
            return True
        try:
            # This takes three times as long, and works for any PyTorch and any type.
            return (
                all(map(sys.modules["torch"].Tensor.is_set_to, tensors, self._aliases))
                and list(map(_dtype, tensors)) == self._dtypes
                and _tensors.addresses_of(self._storages) == self._addresses
            )
        except RuntimeError:
            return False  # Then `inspect` gets to say what is wrong.
