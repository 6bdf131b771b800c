"""Finding and loading the compiled kernels."""

import ctypes
import functools
import importlib.util
import math
import os
from pathlib import Path

import jax

QUOTA = Path("/sys/fs/cgroup/cpu.max")


@functools.cache
def _open(instruction_set: str) -> ctypes.CDLL | None:
    spec = importlib.util.find_spec("_scanfold_native")
    return ctypes.CDLL(str(Path(spec.origin).with_name(f"{instruction_set}.so"))) if spec and spec.origin else None


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Those that this CPU runs, best first. There are none if scanfold was installed without a compiler."""
    if not (baseline := _open("baseline")):
        return ()
    baseline.scanfold_instruction_sets.restype = ctypes.c_char_p
    return (*baseline.scanfold_instruction_sets().decode().split(), "baseline")


def default_threads() -> int:
    """`SCANFOLD_THREADS`, or the cores that this process's affinity and its container's quota allow."""
    if chosen := os.environ.get("SCANFOLD_THREADS"):
        if not chosen.isdecimal() or not int(chosen):
            raise ValueError(f"SCANFOLD_THREADS is {chosen!r}. Set it to a positive whole number, or unset it.")
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, period = QUOTA.read_text().split() if QUOTA.exists() else ("max", "1")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


@functools.cache
def _register(instruction_set: str) -> ctypes.CDLL:
    library = _open(instruction_set) if instruction_set in instruction_sets() else None
    if not library:
        raise ValueError(f"This machine cannot run the {instruction_set} kernels. Choose from {instruction_sets()}.")
    library.scanfold_set_threads(default_threads())
    jax.ffi.register_ffi_target(f"scanfold_{instruction_set}", jax.ffi.pycapsule(library.scanfold_call), "cpu")
    return library


def target(instruction_set: str) -> str:
    """The name by which XLA calls these kernels."""
    _register(instruction_set)
    return f"scanfold_{instruction_set}"


def set_threads(instruction_set: str, threads: int) -> None:
    _register(instruction_set).scanfold_set_threads(threads)
