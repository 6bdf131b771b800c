"""Making an assembled model ready to run: its dtype, its kernels, and the layout of its weights."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from scanfold.layers import Layer, Model
from scanfold.layers.kernels import Kernels, choose_kernels
from scanfold.layers.kernels.matrix import Matrix
from scanfold.layers.storage import store

DTYPES = ("float32", "bfloat16", "float16")


def dtype_name(dtype: DTypeLike) -> str:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in DTYPES:
        raise ValueError(f"dtype is {dtype!r}. Choose one of {', '.join(DTYPES)}.")
    return name


def check_options(quantize: str | None, mesh: jax.sharding.Mesh | None) -> None:
    for name, value in (("quantize", quantize), ("mesh", mesh)):
        if value is not None:
            raise ValueError(f"This release does not support {name}={value!r}. Leave it out.")


def prepare(
    model: Model,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    kernels: str | Kernels = "auto",
    mesh: jax.sharding.Mesh | None = None,
) -> Model:
    """The second half of `load`, for a model assembled from `scanfold.layers` or one that is already prepared.

    Matrices take `dtype`; vectors such as norm scales and biases are always float32.
    """
    check_options(quantize, mesh)
    chosen = choose_kernels(kernels)
    # XLA's own bfloat16 on a CPU can be 8 times slower than its float32.
    name = dtype_name(dtype if dtype is not None else "float32" if chosen == Kernels() else model.dtype)

    def visit(node: Any) -> Any:
        if isinstance(node, Matrix):
            return store(node, jnp.dtype(name), chosen.packs_weights)
        if isinstance(node, Layer):
            children = jax.tree.map(visit, node, is_leaf=lambda x: x is not node and isinstance(x, Layer | Matrix))
            return children.replace(kernels=chosen)
        return jax.device_put(node.astype(jnp.float32) if jnp.issubdtype(node.dtype, jnp.floating) else node)

    return visit(model).replace(dtype=name)
