"""The benchmark's models. Speed depends on shapes and not on values, so most are random weights at a published size."""

import json
import os
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from scanfold.engine.models.outline import tensor_shapes
from scanfold.engine.source import Source

FOLDER = Path(os.environ.get("SCANFOLD_BENCH_DIR", "build/benchmarks"))
PUBLISHED = {"smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct"}
SIZED: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": dict(
        model_type="qwen3_5_text", vocab_size=248320, hidden_size=1024, intermediate_size=3584, num_hidden_layers=24,
        num_attention_heads=8, num_key_value_heads=2, head_dim=256, partial_rotary_factor=0.25, rope_theta=1e7,
        linear_num_key_heads=16, linear_num_value_heads=16, linear_key_head_dim=128, linear_value_head_dim=128,
        linear_conv_kernel_dim=4, rms_norm_eps=1e-6, max_position_embeddings=262144, tie_word_embeddings=True,
    ),
    "lfm2-350m": dict(
        model_type="lfm2", vocab_size=65536, hidden_size=1024, intermediate_size=4608, num_hidden_layers=16,
        num_attention_heads=16, num_key_value_heads=8, full_attn_idxs=[2, 5, 8, 10, 12, 14], conv_L_cache=3,
        rope_theta=1e6, norm_eps=1e-5, max_position_embeddings=128000, tie_word_embeddings=True,
    ),
}  # fmt: skip


def write_random(config: dict[str, Any], folder: Path) -> Path:
    """A bfloat16 checkpoint, unless it is there already."""
    if not (folder / "config.json").exists():
        random = np.random.default_rng(0)
        tensors = {
            name: (0.02 * random.standard_normal(shape, np.float32) + ("norm" in name)).astype(ml_dtypes.bfloat16)
            for name, shape in tensor_shapes(config).items()
        }
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def checkpoint(name: str) -> Path:
    if name in SIZED:
        return write_random(SIZED[name], FOLDER / name)
    source = Source(PUBLISHED[name])
    source.require("config.json")
    return source.require("model.safetensors").parent
