"""How a weight matrix is laid out in memory. Only `Linear` and the matmul kernels look inside."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from scanfold.cache.batch import static

PANEL = 32  # outputs that the native matmul reads side by side; kPanel in csrc/tile.h


def to_panels(x: Any, steps: int) -> Any:
    """`[..., out, in]` as `[..., out / PANEL, in / steps, PANEL, steps]`, padded with zeros. NumPy stays NumPy."""
    *lead, outputs, inputs = x.shape
    if outputs % PANEL or inputs % steps:
        padding = [(0, 0)] * len(lead) + [(0, -outputs % PANEL), (0, -inputs % steps)]
        x = (np if isinstance(x, np.ndarray) else jnp).pad(x, padding)
    return x.reshape(*lead, x.shape[-2] // PANEL, PANEL, x.shape[-1] // steps, steps).swapaxes(-2, -3)


def from_panels(x: Array, outputs: int, inputs: int) -> Array:
    *lead, panels, depth, _, steps = x.shape
    return x.swapaxes(-2, -3).reshape(*lead, panels * PANEL, depth * steps)[..., :outputs, :inputs]


def word_steps(dtype: Any) -> int:
    """How many neighbouring inputs share a 32-bit word of a panel. The CPU widens float16 best on its own."""
    return 1 if dtype == jnp.float16 else 4 // np.dtype(dtype).itemsize


def decode_fp4(codes: Array) -> Array:
    """The low four bits as a float: a sign, then an index into 0, 0.5, 1, 1.5, 2, 3, 4, 6."""
    size = lax.bitcast_convert_type(((codes & 7) << 22) + (126 << 23), jnp.float32)
    return jnp.where(codes & 8 != 0, -1.0, 1.0) * jnp.minimum(size, 2 * size - 1)


def decode_exponent(scales: Array) -> Array:
    """`2 ** (scales - 127)`."""
    return lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)


class Matrix(struct.PyTreeNode):
    """A logical `[out, in]` matrix, or a stack of them, `[groups, out, in]`.

    With `scales`, each run of `block` inputs is multiplied by its scale. The values are then float8_e4m3fn with float32
    scales, or MXFP4: two codes a byte, low half first, with exponents for scales. Packing in panels only moves values,
    so a float matrix stays an ordinary trainable leaf. Until `prepare`, the leaves may be `Stored` tensors.
    """

    values: Any
    shape: tuple[int, int] = static()  # of one matrix
    scales: Any = None  # [..., out, in / block]
    block: int = static(default=0)
    packed: bool = static(default=False)

    @property
    def groups(self) -> tuple[int, ...]:
        return tuple(self.values.shape[: -4 if self.packed else -2])

    def map(self, values: Callable[[Any], Any], scales: Callable[[Any], Any] | None = None, **changes: Any) -> Matrix:
        """Apply one function to the values, and another (by default the same) to the scales."""
        new_scales = None if self.scales is None else (scales or values)(self.scales)
        return self.replace(values=values(self.values), scales=new_scales, **changes)

    def pack(self) -> Matrix:
        if self.packed:
            return self
        return self.map(lambda x: to_panels(x, word_steps(x.dtype)), lambda x: to_panels(x, 1), packed=True)

    def unpack(self) -> Matrix:
        if not self.packed:
            return self
        outputs, inputs = self.shape
        stored = inputs // 2 if self.values.dtype == jnp.uint8 else inputs
        return self.map(
            lambda x: from_panels(x, outputs, stored), lambda x: from_panels(x, outputs, inputs), packed=False
        )

    def dense(self, dtype: Any = jnp.float32) -> Array:
        """`[..., out, in]`, in its own dtype if it is a float matrix and otherwise in `dtype`."""
        plain = jax.tree.map(jnp.asarray, self.unpack())
        values, scales = plain.values, plain.scales
        if scales is None:
            return values
        if values.dtype == jnp.uint8:
            codes = jnp.stack([values & 15, values >> 4], axis=-1).reshape(*values.shape[:-1], -1)
            values, scales = decode_fp4(codes.astype(jnp.int32)), decode_exponent(scales)
        return (values.astype(jnp.float32) * jnp.repeat(scales, self.block, axis=-1)[..., : self.shape[1]]).astype(
            dtype
        )
