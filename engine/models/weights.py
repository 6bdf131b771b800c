"""The tensors of a checkpoint, by name. Each is checked against the shape that the config implies."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from scanfold.engine.models.config import Config
from scanfold.engine.source import ONLY_SAFETENSORS, Source
from scanfold.layers import Linear
from scanfold.layers.kernels.matrix import Matrix
from scanfold.layers.stored import Stored

DTYPES = {
    "F32": np.float32, "BF16": ml_dtypes.bfloat16, "F16": np.float16, "F64": np.float64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn, "BOOL": np.bool_, "U8": np.uint8, "I8": np.int8,
    "I16": np.int16, "I32": np.int32, "I64": np.int64,
}  # fmt: skip
FLOATS = tuple(np.dtype(DTYPES[name]) for name in ("F32", "BF16", "F16", "F64"))
# Draft heads, vision towers and buffers that older exporters saved.
UNUSED = re.compile(r"^(model\.)?(mtp|visual|vision_tower|multi_modal_projector)\.|\.rotary_emb\.inv_freq$")


def _on_disk(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Stored:
    # A fresh map for each read: its pages leave this process as soon as the slice is dropped.
    return Stored(shape, dtype, lambda begin, end: np.asarray(np.memmap(path, dtype, "r", offset, shape)[begin:end]))


def read_shard(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            specs = {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Download it again.") from None
    # safetensors has checked that the tensors fill the file's tail in this order, with no gaps.
    offset, tensors = path.stat().st_size, {}
    for name, (shape, code) in reversed(specs.items()):
        if code not in DTYPES:
            raise ValueError(f"{name} in {path} has the unsupported dtype {code}. Use an unquantised checkpoint.")
        dtype = np.dtype(DTYPES[code])
        offset -= math.prod(shape) * dtype.itemsize
        tensors[name] = _on_disk(path, offset, shape, dtype)
    return tensors


def read_tensors(source: Source) -> dict[str, Stored]:
    if single := source.find("model.safetensors"):
        return read_shard(single)
    index = source.json("model.safetensors.index.json").get("weight_map")
    if not index or not isinstance(index, dict):
        raise FileNotFoundError(
            f"{source.name} has neither model.safetensors nor an index of shards. {ONLY_SAFETENSORS}"
        )
    return read_shards(source, index.values())


def read_shards(source: Source, names: Iterable[Any]) -> dict[str, Stored]:
    shards = sorted(set(map(str, names)))
    if outside := [shard for shard in shards if Path(shard).name != shard or shard == ".."]:
        raise ValueError(f"The index of {source.name} names {outside[0]}, outside its folder. Use plain file names.")
    paths = [source.require(shard) for shard in shards]
    return {name: tensor for path in paths for name, tensor in read_shard(path).items()}


@dataclasses.dataclass(frozen=True)
class Weights:
    """A view of the tensors under one prefix: `weights / "mlp"` goes a level deeper."""

    tensors: dict[str, Stored]
    quantisation: Config
    prefix: str = ""
    used: set[str] = dataclasses.field(default_factory=set)

    def __truediv__(self, name: str | int) -> Weights:
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def rows(self, name: str, default: int) -> int:
        """The length of a tensor's first axis, where the config cannot be trusted for it."""
        return (*self.tensors[self.prefix + name].shape, default)[0] if name in self else default

    def skip(self, pattern: str) -> None:
        """Accept that the tensors whose names match are not needed."""
        matches = re.compile(re.escape(self.prefix) + pattern).fullmatch
        self.used.update(filter(matches, self.tensors))

    def stored(self, name: str, *shape: int, dtypes: tuple[np.dtype, ...] = FLOATS) -> Stored:
        name = self.prefix + name
        if name not in self.tensors:
            raise ValueError(f"The checkpoint has no tensor {name}. Check that config.json belongs to these weights.")
        tensor = self.tensors[name]
        if tensor.shape != shape:
            raise ValueError(
                f"The tensor {name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}. "
                "Check that it belongs to these weights."
            )
        if tensor.dtype not in dtypes:
            raise ValueError(f"The tensor {name} is {tensor.dtype}, not {dtypes[0]}. Use an unquantised checkpoint.")
        self.used.add(name)
        return tensor

    def array(self, name: str, *shape: int) -> Any:
        """A small tensor, read now, in float32."""
        return self.stored(name, *shape).whole().astype(np.float32)

    def taps(self, name: str, channels: int, taps: int) -> Any:
        """A depthwise convolution's weight, as `[taps, channels]`."""
        return self.array(f"{name}.weight", channels, 1, taps)[:, 0].T

    def joined_taps(self, channels: dict[str, int], taps: int) -> Any:
        """Several convolutions as one, from the channels of each by name."""
        return np.concatenate([self.taps(name, size, taps) for name, size in channels.items()], axis=1)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        weight = self.matrix(f"{name}.weight", outputs, inputs)
        return Linear(weight, self.array(f"{name}.bias", outputs) if bias else None)

    def _is_fp8(self, name: str) -> bool:
        return f"{name}_scale_inv" in self

    def matrix(self, name: str, *shape: int) -> Matrix:
        """A float or FP8 tensor `[..., out, in]`."""
        *lead, outputs, inputs = shape
        if not self._is_fp8(name):
            return Matrix(self.stored(name, *shape), (outputs, inputs))
        match self.quantisation.get("weight_block_size"):
            case [int(high), int(wide)] if high > 0 and wide >= 4 and wide.bit_count() == 1:
                values = self.stored(name, *shape, dtypes=(np.dtype(DTYPES["F8_E4M3"]),))
            case _:
                self.quantisation.reject("weight_block_size", "two sizes, the second a power of two from 4 up")
        blocks = self.stored(f"{name}_scale_inv", *lead, -(-outputs // high), -(-inputs // wide))

        # With scales of its own, each row can be moved and fused like a row of floats.
        def read(begin: int, end: int) -> np.ndarray:
            return blocks.whole().astype(np.float32)[..., np.arange(outputs) // high, :][begin:end]

        scales = Stored((*lead, outputs, blocks.shape[-1]), np.dtype(np.float32), read)
        return Matrix(values, (outputs, inputs), scales, wide)

    def check_all_used(self) -> None:
        if unused := sorted(name for name in self.tensors.keys() - self.used if not UNUSED.search(name)):
            raise ValueError(
                f"The checkpoint has {len(unused)} tensors that its config does not call for, such as {unused[0]}. "
                "Check that config.json belongs to these weights."
            )
