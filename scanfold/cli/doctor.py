"""A report on this installation, ready to paste into a bug report."""

import platform
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import jax

from scanfold.engine.models.load import load
from scanfold.engine.models.prepare import prepare
from scanfold.engine.models.verify import verify
from scanfold.layers import MLA, Attention, Block, GatedDelta, Model, MoE
from scanfold.layers.kernels import choose_kernels, library


@jax.jit
def sample_model() -> Model:
    """Small, with a use for every kernel."""
    key, embed = jax.random.key(0), 128
    blocks = [
        Block.init(key, embed, Attention.init(key, embed, heads=4, kv_heads=2, head_size=64, window=32, sinks=True)),
        Block.init(key, embed, GatedDelta.init(key, embed, heads=2, key_size=128)),
        Block.init(
            key, embed, MLA.init(key, embed, 2, rank=64, head_size=64, rotary=64), MoE.init(key, embed, 128, 4, 2)
        ),
    ]
    return Model.init(key, 256, embed, blocks).replace(dtype="bfloat16")


def report(name: str | None, kernels: str, exact: bool, **formats: Any) -> Iterator[str]:
    yield f"python: {platform.python_version()} on {platform.system()} {platform.machine()}"
    wanted = "scanfold", "jax", "libtpu", "flax", "numpy", "tokenizers", "safetensors"
    found = {package.name: package.version for package in metadata.distributions() if package.name.startswith(wanted)}
    yield "packages: " + ", ".join(f"{package} {version}" for package, version in sorted(found.items()))
    yield f"devices: {jax.device_count()} x {jax.devices()[0].device_kind} ({jax.default_backend()})"
    yield f"native kernels: {', '.join(library.instruction_sets()) or 'not built'}; {library.default_threads()} threads"

    chosen = choose_kernels(kernels, exact)  # as an object, which `prepare` takes unchecked
    yield f"chosen kernels: {chosen}"
    model = load(name, kernels=chosen, **formats) if name else prepare(sample_model(), kernels=chosen, **formats)
    yield f"model: {name or 'a built-in sample'}, {model.quantize or model.dtype}"
    if chosen.name != "pallas":
        yield "checks: none, since only Pallas kernels are compiled on the spot"
        return
    for kernel, problem in verify(model).items():
        yield f"check of {kernel}: {problem or 'agrees with its twin'}"
