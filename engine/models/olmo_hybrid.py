"""OLMo Hybrid: pre-norm delta layers, with a post-norm attention layer in every four."""

from scanfold.engine.models import parts
from scanfold.engine.models.config import Config
from scanfold.engine.models.qwen3_5 import delta_sizes
from scanfold.engine.models.weights import Weights
from scanfold.layers import Block, GatedDelta, Linear, Model, Norm


def _delta(config: Config, weights: Weights) -> GatedDelta:
    key_heads, heads, key_size, value_size = delta_sizes(config)
    widths = {"q": key_heads * key_size, "k": key_heads * key_size, "v": heads * value_size}
    qkv = Linear.fuse(**{part: weights.linear(f"{part}_proj", width, config.embed) for part, width in widths.items()})
    z, b, a = (
        weights.linear(f"{p}_proj", n, config.embed) for p, n in (("g", widths["v"]), ("b", heads), ("a", heads))
    )
    # Some exporters cut the taps into equal thirds, whatever the widths.
    cuts = {part: weights.rows(f"{part}_conv1d.weight", widths[part]) for part in "qk"}
    cuts["v"], size = qkv.outputs - sum(cuts.values()), config.size("linear_conv_kernel_dim", default=4)
    return GatedDelta(
        Linear.fuse(qkv=qkv, z=z, b=b, a=a),
        weights.joined_taps({f"{part}_conv1d": channels for part, channels in cuts.items()}, size),
        weights.array("A_log", heads),
        weights.array("dt_bias", heads),
        Norm(weights.array("o_norm.weight", value_size), 1e-5),
        weights.linear("o_proj", config.embed, widths["v"]),
        key_size,
        max_beta=2.0 if config.flag("linear_allow_neg_eigval", default=True) else 1.0,
    )


def _full_block(config: Config, layer: Weights) -> Block:
    weights = layer / "self_attn"
    mixer = parts.attention(config, weights, bias=parts.attention_bias(config))
    q_norm, k_norm = (parts.norm(config, weights / f"{part}_norm", mixer.project.widths[part]) for part in "qk")
    no_rope = config.rope_options().values.get("rope_theta", 1e4) is None
    mixer = mixer.replace(q_norm=q_norm, k_norm=k_norm, rope=None if no_rope else mixer.rope)
    first = "feedforward_layer_norm" if "feedforward_layer_norm.weight" in layer else "post_attention_layernorm"
    norms = (parts.norm(config, layer / name, config.embed) for name in (first, "post_feedforward_layernorm"))
    return Block(None, mixer, None, parts.mlp(config, layer / "mlp"), *norms)


def olmo_hybrid(config: Config, weights: Weights) -> Model:
    is_full = config.every_nth_full(4, "linear_attention")

    def block(index: int, layer: Weights) -> Block:
        if is_full[index]:
            return _full_block(config, layer)
        mixer, mlp = _delta(config, layer / "linear_attn"), parts.mlp(config, layer / "mlp")
        return parts.block(config, layer, mixer, mlp, names=("attention_layer_norm", "feedforward_layer_norm"))

    return parts.model(config, weights, block)
