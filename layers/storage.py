"""Bringing a matrix from disk into the form in which it is used."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from scanfold.layers.kernels.matrix import TILE_PANEL, Matrix
from scanfold.layers.stored import Stored

READ_ELEMENTS = 1 << 22  # read from disk at a time


def store(weight: Matrix, dtype: DTypeLike, panel: int) -> Matrix:
    """The matrix on the device, in panels unless `panel` is 0. Floats take `dtype`; FP8 and MXFP4 stay as they are."""
    pack, pack_scales = weight.packers(panel) if panel else (lambda x: x, lambda x: x)
    floats = weight.scales is None

    def values(x: Any) -> Any:
        return pack(x.astype(dtype, copy=False) if floats else x)

    changes = dict(panel=panel, decodes_to="float32" if floats else np.dtype(dtype).name)
    return weight.unpack().map(lambda x: _arranged(x, values), lambda x: _arranged(x, pack_scales), **changes)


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
    least = TILE_PANEL if len(source.shape) == 2 else 1  # whole panels of either kind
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
