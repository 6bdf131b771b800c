"""The feed-forward layer."""

from __future__ import annotations

import jax
from jax import Array

from scanfold.cache.batch import Batch, static
from scanfold.layers.layer import Layer
from scanfold.layers.linear import Linear


class MLP(Layer):
    """`down(activation(gate x) * up x)`, or `down(activation(up x))` if `up` is not fused with a gate."""

    up: Linear  # parts gate and up, or none
    down: Linear
    activation: str = static(default="silu")

    @classmethod
    def init(cls, key: Array, embed: int, width: int) -> MLP:
        first, second = jax.random.split(key)
        return cls(Linear.init(first, embed, {"gate": width, "up": width}), Linear.init(second, width, embed))

    def __call__(self, x: Array, batch: Batch) -> Array:
        gate, up = self.up.split(x).values() if self.up.parts else (self.up(x), None)
        return self.down(self.kernels.activate(gate, None, up, kind=self.activation))
