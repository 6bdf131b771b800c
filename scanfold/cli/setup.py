"""From a command's flags to a model, its tokenizer and an engine."""

import dataclasses
import functools
from typing import Any, Self

import scanfold as sf
from scanfold.layers import Model


@dataclasses.dataclass
class Setup:
    model: str
    dtype: str | None
    quantize: str | None
    kv_dtype: str | None
    kernels: str
    exact: bool
    max_len: int | None
    cache_dir: str | None
    speculate: int
    draft: str | None

    @classmethod
    def take(cls, options: dict[str, Any]) -> Self:
        """Removes its own flags from `options`."""
        return cls(*(options.pop(field.name) for field in dataclasses.fields(cls)))

    def _load(self, name: str) -> Model:
        return sf.load(name, self.dtype, self.quantize, self.kernels, exact=self.exact, kv_dtype=self.kv_dtype)

    @functools.cached_property
    def loaded(self) -> Model:
        return self._load(self.model)

    @functools.cached_property
    def tokenizer(self) -> sf.Tokenizer:
        return sf.load_tokenizer(self.model)

    def engine(self, **options: Any) -> sf.Engine:
        own: dict[str, Any] = {"max_len": self.max_len, "cache_dir": self.cache_dir, "speculate": self.speculate}
        draft = None if self.draft is None else self._load(self.draft)
        return sf.Engine(self.loaded, self.tokenizer, draft=draft, **own | options)
