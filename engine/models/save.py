"""Writing a model as a checkpoint that transformers loads."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from scanfold.cache.names import named
from scanfold.cache.placement import spans_hosts, to_host
from scanfold.engine.files import replacing
from scanfold.engine.lora import is_linear, merge_lora
from scanfold.engine.models import quantized
from scanfold.engine.models.origins import Origins
from scanfold.engine.source import Name, Source
from scanfold.layers import Model

SHARD_BYTES = 2 << 30
COPIED = (
    "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", "preprocessor_config.json", "processor_config.json",
)  # fmt: skip


def new_folder(folder: Name) -> Any:
    if (path := Path(folder).expanduser()).exists() and (path.is_file() or any(path.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder. Remove it, or choose another.")
    return replacing(folder)


def _check_layers(model: Model, origins: Origins, base: Name) -> None:
    def shapes(model: Model) -> dict[str, Any]:
        return {
            name: (x.weight.groups, x.outputs, x.inputs, np.shape(x.whole_bias())) if is_linear(x) else x.shape
            for name, x in named(model, is_linear).items()
        }

    if shapes(model) != shapes(origins.model):
        raise ValueError(f"This model does not have the layers of {base}. Give the checkpoint that it came from.")


def _tensors(model: Model, origins: Origins) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor, as soon as all of it has been found."""
    ours, theirs = named(model, is_linear), named(origins.model, is_linear)
    tensors: dict[str, np.ndarray] = {}
    missing = {name: math.prod(shape) for name, shape in origins.shapes.items()}

    def fill(name: str, dtype: Any, shape: tuple[int, ...], index: Any, values: np.ndarray) -> None:
        if name not in tensors:
            tensors[name] = np.zeros(origins.shapes[name], dtype)
        tensors[name].reshape(shape)[index] = values
        missing[name] -= values.size

    for node, origin in zip(ours.values(), theirs.values(), strict=True):
        matrix, small = (node.dense(), node.whole_bias()) if is_linear(node) else (np.empty(0), np.asarray(node))
        addresses = origin.bias if is_linear(origin) else origin
        spans = origins.spans(origin.weight.values) if is_linear(node) else ()
        for name, group, outputs, rows, columns, transposed in spans:
            block = matrix[group][outputs]
            index = np.ix_(rows, columns) if transposed else rows
            fill(name, jnp.dtype(model.dtype), (-1, origins.shapes[name][-1]), index, block.T if transposed else block)
        for name, mask, index, added in origins.elements(addresses) if small is not None else ():
            fill(name, np.float32, (-1,), index, small[mask] - added)
        for name in [name for name in tensors if not missing[name]]:
            yield name, tensors.pop(name)
    for name, tensor in origins.unused.items():
        yield name, tensor.whole()


def _shards(tensors: Iterator[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        if shard and sum(x.nbytes for x in shard.values()) + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = np.ascontiguousarray(tensor)
    yield shard


def _write(folder: Path, stem: str, tensors: Iterator[tuple[str, np.ndarray]]) -> tuple[dict[str, str], int]:
    """The file of each tensor, and their bytes."""
    files, size = dict[str, str](), 0
    for number, shard in enumerate(_shards(tensors), 1):
        save_file(shard, path := folder / f"{stem}-{number:05}.safetensors", {"format": "pt"})
        files, size = files | dict.fromkeys(shard, path.name), size + sum(x.nbytes for x in shard.values())
    return files, size


def _write_floats(folder: Path, model: Model, origins: Origins) -> None:
    files, size = _write(folder, "model", _tensors(model, origins))
    if len(names := set(files.values())) == 1:
        (folder / names.pop()).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def save(folder: Name, model: Model, base: Name) -> None:
    """Write a new folder that `load` and transformers read. An adapter is merged; FP8 and MXFP4 become floats.

    A model with `quantize` keeps its codes, and only `load` reads that folder.

    Args:
        base: the checkpoint that the model was loaded from. A model is only its weights, so the config, the tokenizer,
            the tensors' names and any vision tower are taken from there.
    """
    if not isinstance(model, Model):
        raise TypeError(f"Expected a folder and then a model, not a {type(model).__name__}.")
    model = merge_lora(model)
    if spans_hosts(model.mesh):
        model = jax.tree.map(to_host, model)
        if jax.process_index():
            return
    with new_folder(folder) as temporary:
        source = Source(base)
        _check_layers(model, origins := Origins(source, tied=model.head is None), base)
        temporary.mkdir()
        if model.quantize:
            files, _ = _write(temporary, "quantized", quantized.arrays(model))
            quantized.write_manifest(temporary, model.dtype, origins.shapes, sorted(set(files.values())))
        else:
            _write_floats(temporary, model, origins)
        for section in filter(None, (origins.config, origins.config.get("text_config"))):
            section.pop("torch_dtype", None)
            section["dtype"] = model.dtype
        (temporary / "config.json").write_text(json.dumps(origins.config, indent=2))
        for found in filter(None, map(source.find, COPIED)):
            shutil.copyfile(found, temporary / found.name)
