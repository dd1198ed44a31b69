"""Arrays for large results. A new one costs a fault for every page, and a GPU cannot copy to it at full speed."""

import math

import numpy as np

from qlstm.engine.device import Device
from qlstm.model import Array

_MOST_BLOCKS, _LARGEST_BLOCK = 3, 256 << 20


class _Block:
    def __init__(self, device: Device, size: int) -> None:
        self.bytes, self.is_lent = np.zeros(size, np.uint8), False
        self._pin = device.pin(self.bytes.ctypes.data, size)

    def __del__(self) -> None:
        self._pin = None  # It must go before the memory does.


class _Loan:
    """NumPy keeps this alive for as long as the array or any view of it lives."""

    def __init__(self, block: _Block) -> None:
        self._block, block.is_lent = block, True
        self.__array_interface__ = block.bytes.__array_interface__

    def __del__(self) -> None:
        self._block.is_lent = False


class PinnedResults:
    """Lends a few blocks of pinned memory. While the caller holds them all, further results are ordinary arrays."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._blocks: list[_Block] = []

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        block = next((each for each in self._blocks if not each.is_lent and each.bytes.size >= size), None)
        if block is None:
            lent = [each for each in self._blocks if each.is_lent]
            if len(lent) == _MOST_BLOCKS or size > _LARGEST_BLOCK:
                return np.empty(shape, dtype)
            self._blocks = [*lent, block := _Block(self._device, 1 << (size - 1).bit_length())]
        return np.asarray(_Loan(block))[:size].view(dtype).reshape(shape)
