"""Qwen3.5: the gated delta rule, with gated full attention in every fourth layer."""

from scanfold.engine.models import parts
from scanfold.engine.models.config import Config
from scanfold.engine.models.weights import Weights
from scanfold.layers import Block, GatedDelta, Linear, Mixer, Model


def delta_sizes(config: Config) -> tuple[int, int, int, int]:
    """Key heads, value heads, and the size of each."""
    key_heads, heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    if heads % key_heads:
        config.reject("linear_num_key_heads", f"a divisor of the {heads} value heads")
    return key_heads, heads, config.size("linear_key_head_dim"), config.size("linear_value_head_dim")


def _delta(config: Config, weights: Weights) -> GatedDelta:
    key_heads, heads, key_size, value_size = delta_sizes(config)
    widths = {"qkv": 2 * key_heads * key_size + heads * value_size, "z": heads * value_size, "b": heads, "a": heads}
    return GatedDelta(
        Linear.fuse(**{part: weights.linear(f"in_proj_{part}", width, config.embed) for part, width in widths.items()}),
        weights.taps("conv1d", widths["qkv"], config.size("linear_conv_kernel_dim", default=4)),
        weights.array("A_log", heads),
        weights.array("dt_bias", heads),
        parts.norm(config, weights / "norm", value_size),  # the one norm without an offset
        weights.linear("out_proj", config.embed, widths["z"]),
        key_size,
    )


def qwen3_5(config: Config, weights: Weights) -> Model:
    config = config.defaults(head_dim=256, partial_rotary_factor=0.25)
    is_full = config.every_nth_full(config.size("full_attention_interval", default=4), "linear_attention")

    def mixer(index: int, layer: Weights) -> Mixer:
        if not is_full[index]:
            return _delta(config, layer / "linear_attn")
        return parts.attention(config, layer / "self_attn", None, parts.attention_bias(config), parts.offset_norm, True)

    def block(index: int, layer: Weights) -> Block:
        return parts.block(config, layer, mixer(index, layer), parts.mlp(config, layer / "mlp"), parts.offset_norm)

    return parts.model(config, weights, block, parts.offset_norm)
