"""Decode with 8 experts and with 64, when both choose 4: python -m benchmarks.experts"""

import functools

import jax
import numpy as np

import scanfold as sf
from benchmarks import machine
from benchmarks.checkpoints import FOLDER, write_random
from scanfold.cache.names import nbytes

# Even the small model is many times the size of a CPU's cache.
CONFIG = dict(
    model_type="qwen3_moe", vocab_size=8192, hidden_size=1024, num_hidden_layers=8, num_attention_heads=8,
    num_key_value_heads=2, moe_intermediate_size=512, num_experts_per_tok=4,
)  # fmt: skip


def speed(model: sf.layers.Model) -> float:
    """Sampled, so that the tokens, and with them the experts, keep changing."""
    state = jax.block_until_ready(sf.step(model, sf.init_state(model), np.arange(16)[None])[1])
    decode = functools.partial(sf.generate, model, state, sampling=sf.Sampling(temperature=2, seed=0), donate=True)
    return 64 / machine.seconds(lambda: jax.block_until_ready(decode()))


def main() -> None:
    models = {n: sf.load(write_random(CONFIG | dict(num_experts=n), FOLDER / f"experts-{n}")) for n in (8, 64)}
    best = machine.best_of({count: functools.partial(speed, model) for count, model in models.items()}, rounds=6)
    for count, model in models.items():
        print(f"{count} experts, {nbytes(model) / 1e6:.0f} MB: {best[count]:.1f} tokens a second")
    print(f"64 experts take {best[8] / best[64]:.2f} times as long as 8")


if __name__ == "__main__":
    main()
