"""Makes a call's tensors from small whole numbers, whose sums are exact in any order, and digests them."""

from math import prod
from zlib import crc32

import numpy as np
import torch

OFFSETS = 1 << 16
# Made once, before the ranks are forked, because drawing numbers would take longer than the calls do.
NUMBERS = torch.from_numpy(np.random.RandomState(0).randint(-2, 4, 1 << 22, dtype=np.int8))


class Tensors:
    """The tensors of one call on one rank. `bases` holds the whole storage of each, gaps included."""

    def __init__(self, dtype, salt):
        self.dtype, self._salt = getattr(torch, dtype), salt
        self.bases, self.input_bases = [], []

    def input(self, shape, view=None):
        tensor = self._make(shape, view)
        self.input_bases.append(self.bases[-1])
        return tensor

    def output(self, shape, view=None):
        return self._make(shape, None if view == "expanded" else view)

    def _make(self, shape, view):
        match view:
            case "offset":
                before = 1 + crc32(self._salt.encode()) % 7
                return self._base([before + prod(shape) + 2])[before:-2].view(shape)
            case "transposed":
                return self._base(shape[::-1]).t()
            case "strided":
                return self._base([*shape, 2])[..., 1]
            case "expanded":
                return self._base([1, *shape[1:]]).expand(shape)
        return self._base(shape)

    def _base(self, shape):
        start, numel = crc32(f"{self._salt} {len(self.bases)}".encode()) % OFFSETS, prod(shape)
        numbers = NUMBERS[start : start + numel].view(shape)
        base = numbers > 1 if self.dtype == torch.bool else numbers.to(self.dtype, copy=True)
        if self.dtype.is_complex:
            base.imag.copy_(NUMBERS[start + 1 : start + 1 + numel].view(shape))
        self.bases.append(base)
        return base


def flatten(value):
    return [value] if isinstance(value, torch.Tensor) else [each for part in value for each in flatten(part)]


def digest(tensors, divisor=None):
    """Text that is equal for equal bytes. Averages over `divisor` ranks need only agree to three places."""
    parts = []
    for tensor in tensors:
        if divisor:
            tensor = (tensor.double() * (divisor * 1000)).round().long()
        flat = tensor.reshape(-1)
        if flat.dtype is torch.bool:  # a known fault of stock's: its sum of two trues is the byte 2
            flat = flat.view(torch.uint8) != 0
        data = flat.clone(memory_format=torch.contiguous_format) if flat.stride() != (1,) else flat
        checksum = crc32(data.view(torch.uint8).numpy())
        parts.append(f"{list(tensor.shape)} {flat[:3].tolist()} {checksum:08x}")
    return "; ".join(parts)
