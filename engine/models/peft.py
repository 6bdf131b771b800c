"""Adapters in PEFT's format, where they belong to the checkpoint's matrices and not to our fused ones."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from scanfold.engine.lora import Adapter, LowRank, linears
from scanfold.engine.models.config import Config
from scanfold.engine.models.origins import Origins, Span
from scanfold.engine.models.save import new_folder
from scanfold.engine.models.weights import read_shard
from scanfold.engine.source import Name, Source

Factors = tuple[np.ndarray, np.ndarray]  # [rows, rank] and [rank, columns], whose product changes a tensor

KEY = re.compile(r"base_model\.model\.(.+)\.lora_(embedding_)?A(?(2)|\.weight)")
UNSUPPORTED = (
    "use_dora", "lora_bias", "modules_to_save", "target_parameters", "trainable_token_indices", "layer_replication",
    "alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora", "kasa_config",
)  # fmt: skip
PLAIN_STARTS = None, True, False, "gaussian", "eva", "orthogonal"  # PiSSA and the like also change the base weights
EMBEDDINGS = "embed_tokens.weight", "wte.weight", "wpe.weight"


def _bare(tensor: str) -> str:
    """Checkpoints and transformers' classes wrap the same layers in different prefixes."""
    return re.sub(r"^((model|language_model|transformer)\.)*", "", tensor)


def _is_transposed(tensor: str) -> bool:
    """Whether PEFT's `B @ A` is the transpose of the tensor's change: in embeddings, and in GPT-2's layers."""
    return tensor.endswith(EMBEDDINGS) or _bare(tensor).startswith("h.")


def _scale(config: Config, module: str, rank: int) -> float:
    patterns = config.section("alpha_pattern")
    key = next((key for key in patterns.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
    alpha = config.number("lora_alpha", default=8) if key is None else patterns.number(key)
    return alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)


def _read(source: Source, origins: Origins) -> dict[str, Factors]:
    config = Config(source.json("adapter_config.json", required=True))
    refused = [key for key in UNSUPPORTED if config.get(key)] + ["bias"] * (config.get("bias") not in (None, "none"))
    refused += ["init_lora_weights"] * (config.get("init_lora_weights") not in PLAIN_STARTS)
    if refused or config.get("peft_type") != "LORA":
        key = refused[0] if refused else "peft_type"
        raise ValueError(f"{source.name} has {key}={config.get(key)!r}, which is not plain LoRA. Merge it with PEFT.")
    if not (path := source.find("adapter_model.safetensors")):
        raise FileNotFoundError(f"{source.name} has no adapter_model.safetensors. Save it so: pickles are never read.")
    tensors, names, factors = read_shard(path), {_bare(name): name for name in origins.shapes}, {}
    for match in filter(None, map(KEY.fullmatch, list(tensors))):
        module, other = match[1], re.sub(r"A(\.weight)?$", r"B\1", match[0])
        if (name := names.get(_bare(f"{module}.weight"))) is None or other not in tensors:
            continue
        a, b = (tensors.pop(key).whole().astype(np.float32) for key in (match[0], other))
        left, right = (a.T, b.T) if _is_transposed(name) else (b, a)
        if not (
            a.ndim == b.ndim == 2 and len(a) == b.shape[1] > 0 and (len(left), right.shape[1]) == origins.shapes[name]
        ):
            raise ValueError(
                f"The adapter's {module} does not fit the base model's. Give the one that it was made for."
            )
        factors[name] = left * np.float32(_scale(config, module, len(a))), right
    # PEFT also saves the frozen embedding beside an adapter for it.
    if (spare := [key for key in tensors if not key.endswith(".base_layer.weight")]) or not factors:
        raise ValueError(
            f"The base model has no place for {[*spare, 'an empty adapter'][0]}. Give the one that it was made for."
        )
    return factors


def _spans(origins: Origins, stacks: bool) -> Iterator[tuple[str, tuple[int, ...], list[Span]]]:
    for name, linear in linears(origins.model).items():
        if stacks or ".experts." not in name:  # most of a model, and seldom adapted
            yield name, linear.weight.values.shape, list(origins.spans(linear.weight.values))


def load_lora(name_or_folder: Name, base: Name) -> Adapter:
    """A PEFT adapter, for `apply_lora`. `base` is the checkpoint that the model was loaded from."""
    origins, adapter = Origins(Source(base), tied=False), {}
    factors = _read(Source(name_or_folder), origins)
    for name, (*groups, outputs, inputs), spans in _spans(origins, any(".experts." in name for name in factors)):
        # The parts of a fused matrix each take their own run of the rank.
        pieces, ranks = [], defaultdict[tuple[int, ...], int](int)
        for span in (span for span in spans if span.tensor in factors):
            left, right = factors[span.tensor][0][span.rows], factors[span.tensor][1][:, span.columns]
            run = slice(ranks[span.group], ranks[span.group] + len(right))
            pieces.append((span, run, right.T, left.T) if span.transposed else (span, run, left, right))
            ranks[span.group] = run.stop
        if pieces:
            rank = max(ranks.values())
            down, up = np.zeros((*groups, rank, inputs), np.float32), np.zeros((*groups, outputs, rank), np.float32)
            for span, run, left, right in pieces:
                up[span.group][span.outputs, run], down[span.group][run] = left, right
            adapter[name] = LowRank(jnp.array(down), jnp.array(up))
    return adapter


def _factors(adapter: Adapter, origins: Origins) -> dict[str, Factors]:
    pieces, found = defaultdict[str, list[Factors]](list), set()
    for name, shape, spans in _spans(origins, any(".experts." in name for name in adapter)):
        if name not in adapter or (*adapter[name].up.shape[:-1], adapter[name].down.shape[-1]) != shape:
            continue
        found.add(name)
        down, up = np.array(adapter[name].down), np.array(adapter[name].up) * np.float32(adapter[name].scale)
        for span in spans:
            if len(origins.shapes[span.tensor]) > 2:
                raise ValueError("PEFT's LoRA cannot hold an adapter for fused experts. Save the merged model.")
            ups, downs = up[span.group][span.outputs], down[span.group]
            used = ups.any(axis=0) | ~up.any()  # the rest of the rank belongs to other parts
            (rows, columns), ups, downs = origins.shapes[span.tensor], ups[:, used], downs[used]
            left, right = np.zeros((rows, len(downs)), np.float32), np.zeros((len(downs), columns), np.float32)
            left[span.rows], right[:, span.columns] = (downs.T, ups.T) if span.transposed else (ups, downs)
            pieces[span.tensor] += [(left, right)] * bool(used.any())
    if misfits := sorted(adapter.keys() - found):
        raise ValueError(f"The adapter's {misfits[0]} does not fit the base model. Give the one that it was made for.")
    return {
        name: (np.hstack([left for left, _ in pairs]), np.vstack([right for _, right in pairs]))
        for name, pairs in pieces.items()
        if pairs
    }


def save_lora(folder: Name, adapter: Adapter, base: Name) -> None:
    """Write a new folder that `load_lora` and PEFT read. `base` is the checkpoint that the model was loaded from."""
    with new_folder(folder) as temporary:
        source = Source(base)
        origins, tensors, ranks = Origins(source, tied=False), dict[str, np.ndarray](), {}
        is_gpt2 = origins.config["model_type"] == "gpt2"
        for name, (left, right) in _factors(adapter, origins).items():
            module = ("transformer." + _bare(name) if is_gpt2 and "lm_head" not in name else name).removesuffix(
                ".weight"
            )
            key = f"base_model.model.{module}." + (
                "lora_embedding_{}" if name.endswith(EMBEDDINGS) else "lora_{}.weight"
            )
            a, b = (left.T, right.T) if _is_transposed(name) else (right, left)
            tensors |= {key.format("A"): np.ascontiguousarray(a), key.format("B"): np.ascontiguousarray(b)}
            ranks[module] = len(a)
        # The scale is in B, so each alpha equals its rank.
        rank = min(ranks.values(), default=1)
        others = {re.escape(module): size for module, size in ranks.items() if size != rank}
        config = dict(
            peft_type="LORA", task_type="CAUSAL_LM", base_model_name_or_path=source.name, target_modules=list(ranks),
            r=rank, lora_alpha=rank, rank_pattern=others, alpha_pattern=others, fan_in_fan_out=is_gpt2,
        )  # fmt: skip
        temporary.mkdir()
        save_file(tensors, temporary / "adapter_model.safetensors", {"format": "pt"})
        (temporary / "adapter_config.json").write_text(json.dumps(config, indent=2))
