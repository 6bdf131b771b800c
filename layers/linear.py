"""The one layer that knows how weights are stored."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from scanfold.cache.batch import static
from scanfold.layers.kernels.matrix import PANEL, Matrix, to_panels
from scanfold.layers.layer import Layer
from scanfold.layers.stored import Stored, concatenate

READ_ELEMENTS = 1 << 22  # read from disk at a time


class Linear(Layer):
    """`x Wᵀ + bias`, or several such projections of one input, fused."""

    weight: Matrix
    bias: Array | None = None  # [out]
    parts: tuple[tuple[str, int], ...] = static(default=())  # the name and width of each fused projection

    @classmethod
    def of(cls, weight: Any, bias: Any = None) -> Linear:
        """From a logical `[out, in]` array."""
        return cls(Matrix(weight, tuple(weight.shape)), bias)

    @classmethod
    def init(cls, key: Array, inputs: int, outputs: int | dict[str, int], bias: bool = False) -> Linear:
        """Random weights. `outputs` is a width, or the width of each named part."""
        parts = () if isinstance(outputs, int) else tuple(outputs.items())
        width = outputs if isinstance(outputs, int) else sum(outputs.values())
        weight = jax.random.normal(key, (width, inputs), jnp.float32) * inputs**-0.5
        return cls.of(weight, jnp.zeros(width, jnp.float32) if bias else None).replace(parts=parts)

    @classmethod
    def fuse(cls, **parts: Linear) -> Linear:
        """Several unprepared projections of one input, as one that reads the input once."""
        weight = concatenate([part.weight.values for part in parts.values()])
        biases = [np.zeros(part.outputs, np.float32) if part.bias is None else part.bias for part in parts.values()]
        bias = concatenate(biases) if any(part.bias is not None for part in parts.values()) else None
        return cls.of(weight, bias).replace(parts=tuple((name, part.outputs) for name, part in parts.items()))

    def deal(self, groups: int, *widths: int) -> list[Linear]:
        """Take apart an unprepared projection whose outputs are `groups` runs of parts with these widths."""
        outputs = np.arange(self.outputs).reshape(groups, -1)
        return [self.select(part.ravel()) for part in np.split(outputs, np.cumsum(widths[:-1]), axis=1)]

    def select(self, outputs: np.ndarray) -> Linear:
        """An unprepared projection with only these outputs, in this order."""
        return Linear.of(self.weight.values[outputs], None if self.bias is None else self.bias[outputs])

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def width(self, part: str) -> int:
        return dict(self.parts)[part]

    def __call__(self, x: Array) -> Array:
        """`[..., in]` to `[..., out]`, in float32."""
        return self._project(x, (self.outputs,))[0]

    def split(self, x: Array) -> dict[str, Array]:
        """The result of each fused part, by name."""
        names, widths = zip(*self.parts, strict=True)
        return dict(zip(names, self._project(x, widths), strict=True))

    def lookup(self, ids: Array) -> Array:
        """The weight's rows, as an embedding table."""
        return self.kernels.lookup(ids, self.weight)

    def _project(self, x: Array, widths: tuple[int, ...]) -> tuple[Array, ...]:
        flat = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        results = self.kernels.matmul(flat, self.weight, self.bias, widths=widths)
        return tuple(y.reshape(*x.shape[:-1], y.shape[-1]) for y in results)


def store(weight: Matrix, dtype: DTypeLike, packed: bool) -> Matrix:
    """The matrix on the device, in `dtype`, and in panels if `packed`."""
    arrange = (lambda x: to_panels(x.astype(dtype, copy=False))) if packed else (lambda x: x.astype(dtype, copy=False))
    if not isinstance(source := weight.values, Stored):
        return Matrix(arrange(weight.dense()), weight.shape, packed)
    shape = jax.eval_shape(arrange, jax.ShapeDtypeStruct(source.shape, dtype)).shape
    values, filled = _aligned(shape, np.dtype(dtype)), 0
    rows = PANEL * max(1, READ_ELEMENTS // (PANEL * math.prod(source.shape[1:])))
    for begin in range(0, source.shape[0], rows):
        piece = arrange(source.read(begin, min(begin + rows, source.shape[0])))
        _words(values[filled : filled + len(piece)])[...] = _words(piece)
        filled += len(piece)
    return Matrix(jax.device_put(values), weight.shape, packed)


def _words(x: np.ndarray) -> np.ndarray:
    """Panels as whole words, which NumPy moves many times faster than pairs of bfloat16."""
    return x.view(np.uint32)[..., 0] if x.ndim > 3 and x.shape[-1] * x.itemsize == 4 else x


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that JAX's CPU back end adopts without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
