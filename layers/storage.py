"""Bringing a matrix from disk into the form in which it is used."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from scanfold.layers.kernels.matrix import PANEL, Matrix, to_panels, word_steps
from scanfold.layers.stored import Stored

READ_ELEMENTS = 1 << 22  # read from disk at a time


def store(weight: Matrix, dtype: DTypeLike, packed: bool) -> Matrix:
    """The matrix on the device, in panels if `packed`. A float matrix takes `dtype`; FP8 and MXFP4 stay as they are."""

    def values(x: Any) -> Any:
        x = x.astype(dtype, copy=False) if weight.scales is None else x
        return to_panels(x, word_steps(x.dtype)) if packed else x

    def scales(x: Any) -> Any:
        return to_panels(x, 1) if packed else x

    return weight.unpack().map(lambda x: _arranged(x, values), lambda x: _arranged(x, scales), packed=packed)


def expanded(weight: Matrix) -> Stored:
    """An unprepared matrix as a stored float tensor, for a use that its quantised form cannot serve."""
    if weight.scales is None:
        return weight.values

    def read(begin: int, end: int) -> np.ndarray:
        return np.asarray(weight.map(lambda x: x.read(begin, end)).dense())

    return Stored(weight.shape, np.dtype(np.float32), read)


def _arranged(source: Any, arrange: Callable[[Any], Any]) -> jax.Array:
    if not isinstance(source, Stored):
        return jax.device_put(arrange(jax.numpy.array(source) if isinstance(source, np.ndarray) else source))
    result = jax.eval_shape(arrange, jax.ShapeDtypeStruct(source.shape, source.dtype))
    values, filled = _aligned(result.shape, result.dtype), 0
    least = PANEL if len(source.shape) == 2 else 1
    rows = least * max(1, READ_ELEMENTS // (least * math.prod(source.shape[1:])))
    for begin in range(0, source.shape[0], rows):
        piece = arrange(source.read(begin, min(begin + rows, source.shape[0])))
        target = values[filled : filled + len(piece)]
        if piece.shape[-1] * piece.itemsize == 4 and piece.strides[-1] == piece.itemsize:
            piece, target = piece.view(np.uint32), target.view(np.uint32)  # NumPy moves whole words many times faster
        target[...] = piece
        filled += len(piece)
    return jax.device_put(values)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that JAX's CPU back end adopts without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
