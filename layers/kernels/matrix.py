"""How a weight matrix is laid out in memory. Only `Linear` and the matmul kernels look inside."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from scanfold.cache.batch import static

PANEL = 32  # outputs that the native matmul reads side by side; kPanel in csrc/tile.h


def to_panels(x: Any) -> Any:
    """`[..., out, in]` as `[..., out / PANEL, in / steps, PANEL, steps]`, padded with zeros. NumPy stays NumPy."""
    steps = 2 if x.dtype == jnp.bfloat16 else 1  # the depths that share a 32-bit word
    *lead, outputs, inputs = x.shape
    if outputs % PANEL or inputs % steps:
        padding = [(0, 0)] * len(lead) + [(0, -outputs % PANEL), (0, -inputs % steps)]
        x = (np if isinstance(x, np.ndarray) else jnp).pad(x, padding)
    return x.reshape(*lead, x.shape[-2] // PANEL, PANEL, x.shape[-1] // steps, steps).swapaxes(-2, -3)


def from_panels(x: Array, outputs: int, inputs: int) -> Array:
    *lead, panels, depth, _, steps = x.shape
    return x.swapaxes(-2, -3).reshape(*lead, panels * PANEL, depth * steps)[..., :outputs, :inputs]


class Matrix(struct.PyTreeNode):
    """A logical `[out, in]` matrix. Packing only moves its values, so they stay an ordinary trainable leaf."""

    values: Any  # [out, in], or its panels; until `prepare`, this may be a `Stored` tensor
    shape: tuple[int, int] = static()
    packed: bool = static(default=False)

    def dense(self) -> Array:
        """`[out, in]`, in the weights' dtype."""
        return from_panels(self.values, *self.shape) if self.packed else jnp.asarray(self.values)
