"""A pure-functional JAX inference engine for hybrid language models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scanfold.cache import State as State
    from scanfold.engine.generate import Generation as Generation
    from scanfold.engine.generate import generate as generate
    from scanfold.engine.models.load import load as load
    from scanfold.engine.models.prepare import prepare as prepare
    from scanfold.engine.sampling import Sampling as Sampling
    from scanfold.engine.sampling import sample as sample
    from scanfold.engine.step import init_state as init_state
    from scanfold.engine.step import step as step
    from scanfold.engine.text.tokenizer import Tokenizer as Tokenizer
    from scanfold.engine.text.tokenizer import load_tokenizer as load_tokenizer

# Names are imported on first use, so that `scanfold --help` does not wait for JAX.
_MODULES = {
    "cache": ("State",),
    "engine.generate": ("Generation", "generate"),
    "engine.models.load": ("load",),
    "engine.models.prepare": ("prepare",),
    "engine.sampling": ("Sampling", "sample"),
    "engine.step": ("init_state", "step"),
    "engine.text.tokenizer": ("Tokenizer", "load_tokenizer"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("cache", "layers"):
        return importlib.import_module(f"scanfold.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'scanfold' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"scanfold.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "cache", "layers"]
