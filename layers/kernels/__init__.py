"""Arrays in, arrays out: each operation in plain JAX, and faster where the hardware allows."""

import functools
import warnings

import jax

from scanfold.layers.kernels import library
from scanfold.layers.kernels.cpu import NativeKernels
from scanfold.layers.kernels.plain import AcceleratorKernels, Kernels

NOT_BUILT = "scanfold was installed without a C++ compiler"
REBUILD = "Install GCC or Clang, then reinstall scanfold."


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def choose_kernels(choice: str | Kernels = "auto") -> Kernels:
    """The kernels for JAX's default platform. A named choice raises if it cannot run; only "auto" falls back."""
    if isinstance(choice, Kernels):
        return choice
    if choice not in ("auto", "reference", "native"):
        raise ValueError(f'kernels is {choice!r}. Choose "auto", "reference" or "native".')
    if (platform := jax.default_backend()) != "cpu":
        if choice == "native":
            raise ValueError(f"The native kernels need a CPU, but JAX is on a {platform}. Set JAX_PLATFORMS=cpu.")
        return AcceleratorKernels()
    if choice != "reference":
        if available := library.instruction_sets():
            return NativeKernels(available[0])
        if choice == "native":
            raise ValueError(f"There are no native kernels, because {NOT_BUILT}. {REBUILD}")
        _warn_once(f"{NOT_BUILT}, so the slower plain JAX kernels are running. {REBUILD}")
    return Kernels()
