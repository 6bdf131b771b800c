"""Low-rank adapters. An adapter is a plain pytree beside the model, so a gradient can leave the model alone."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from scanfold.cache.batch import static
from scanfold.cache.names import as_patterns, named, replace_named, select
from scanfold.cache.placement import Mesh, put
from scanfold.engine.host import whole_number
from scanfold.layers import Linear, Model
from scanfold.layers.kernels.reference.linear import product
from scanfold.layers.storage import Form, place


class LowRank(struct.PyTreeNode):
    """Adds `scale * up @ down` to a matrix, or to each matrix of a stack."""

    down: Array  # [..., rank, in]
    up: Array  # [..., out, rank]
    scale: float = static(default=1.0)


Adapter = dict[str, LowRank]  # by the name of a matrix, as in "blocks.0.mixer.project"


def is_linear(node: Any) -> bool:
    return isinstance(node, Linear)


def linears(model: Model) -> dict[str, Linear]:
    """Every matrix by name. A tied embedding is the head too."""
    found = {name: node for name, node in named(model, is_linear).items() if is_linear(node)}
    return found | {"head": model.head or model.embedding}


def init_lora(
    model: Model, key: Array, rank: int = 8, alpha: float | None = None, targets: str | Iterable[str] | None = None
) -> Adapter:
    """An adapter that changes nothing yet. Fused projections, such as q, k and v, share one `down`.

    Args:
        alpha: the change is scaled by `alpha / rank`, which is 1 by default.
        targets: names of matrices, such as `"blocks.*.mixer.*"`. By default, all in the blocks but routers and stacks.
    """
    rank, found = whole_number("rank", rank, 1), linears(model)
    usual = [n for n, x in found.items() if n.startswith("blocks.") and not (x.weight.groups or n.endswith(".router"))]
    names = usual if targets is None else select(as_patterns(targets), found, "matrix")

    def init(key: Array, linear: Linear) -> LowRank:
        groups, bound = linear.weight.groups, linear.inputs**-0.5
        down = jax.random.uniform(key, (*groups, rank, linear.inputs), jnp.float32, -bound, bound)
        return LowRank(
            down, jnp.zeros((*groups, linear.outputs, rank), jnp.float32), 1.0 if alpha is None else alpha / rank
        )

    adapter = {name: init(key, found[name]) for name, key in zip(names, jax.random.split(key, len(names)), strict=True)}
    return jax.tree.map(lambda x: put(x, model.mesh), adapter)  # where an update leaves it, so that none compiles again


def _adapted(linear: Linear, name: str, change: LowRank) -> Linear:
    rank, groups = change.down.shape[-2], linear.weight.groups
    if (change.down.shape, change.up.shape) != ((*groups, rank, linear.inputs), (*groups, linear.outputs, rank)):
        raise ValueError(f"The adapter's {name} does not fit this model's. Use the model that it was made for.")

    def placed(values: Array) -> Linear:
        return Linear(Form("float32", linear.kernels)(Linear.of(values).weight), kernels=linear.kernels)

    return linear.replace(lora=(placed(change.down), placed(change.up * change.scale)))


@jax.jit
def _attachments(bare: dict[str, Linear], adapter: Adapter) -> dict[str, Any]:
    return {name: _adapted(bare[name], name, change).lora for name, change in adapter.items()}


def apply_lora(model: Model, adapter: Adapter) -> Model:
    """The model with this adapter in place of any other. It shares the model's weights, and is differentiable."""
    if not isinstance(adapter, dict) or not all(isinstance(change, LowRank) for change in adapter.values()):
        raise TypeError(f"Expected an adapter from init_lora or load_lora, not a {type(adapter).__name__}.")
    if adapter.keys() & {"embedding", "head"}:
        model = model.replace(head=model.head or model.embedding)  # the two are now different matrices
    bare = {name: linear.replace(lora=None) for name, linear in linears(model).items()}
    select(tuple(adapter), bare, "matrix")
    loras = _attachments({name: bare[name] for name in adapter}, adapter)
    return replace_named(model, {name: x.replace(lora=loras.get(name)) for name, x in bare.items()}, is_linear)


@jax.jit(static_argnums=(1, 2))
def _merged(linear: Linear, dtype: str, mesh: Mesh | None) -> Linear:
    def add(linear: Linear, change: Array) -> Linear:
        own, others = jnp.split(change, linear.weight.shape[:1], axis=-2)
        weight = place(
            Linear.of(linear.weight.dense() + own).weight, Form(dtype, linear.kernels), mesh, linear.weight.split
        )
        return linear.replace(weight=weight, rest=add(linear.rest, others) if linear.rest else None, lora=None)

    down, up = (part.weight.dense() for part in linear.lora or ())
    return add(linear, product("...or,...ri->...oi", up, down))


def merge_lora(model: Model) -> Model:
    """The model with its adapter added into its weights, and so rounded to its dtype."""
    return replace_named(
        model, {n: _merged(x, model.dtype, model.mesh) for n, x in linears(model).items() if x.lora}, is_linear
    )
