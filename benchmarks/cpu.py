"""scanfold beside llama.cpp, on the same bfloat16 weights and threads: python -m benchmarks.cpu"""

import argparse
import functools
import os
from collections.abc import Callable

import jax
import numpy as np

import scanfold as sf
from benchmarks import machine, to_gguf
from benchmarks.checkpoints import FOLDER, PUBLISHED, SIZED, checkpoint
from benchmarks.llama_cpp_peer import Peer
from scanfold.cache.names import nbytes
from scanfold.engine.speed import CASES, Case, in_generate, in_step_loop

MEMORY_PROBE = """
import sys, jax, scanfold as sf
from scanfold.cache.names import nbytes
model = sf.load(sys.argv[1])
out = sf.generate(model, sf.init_state(model, 1, 1024), [[1] * 512], stop=(), donate=True)
jax.block_until_ready(out)
print(nbytes(model), nbytes(out.state))
"""


def in_llama_cpp(peer: Peer, case: Case) -> float:
    context, tokens = case.tokens(peer.vocab)
    peer.reset()
    if case.seen:
        peer.step(context)
    return case.total / machine.seconds(lambda: [peer.step(tokens) for _ in range(case.calls)])


def check_agreement(model: sf.layers.Model, peer: Peer) -> None:
    """A ratio means nothing unless both sides compute the same model."""
    tokens = np.arange(100, 132)[None]
    peer.reset()
    ours, theirs = sf.step(model, sf.init_state(model, 1, 32), tokens)[0], peer.step(tokens)
    if (correlation := np.corrcoef(ours[0], theirs[0])[0, 1]) < 0.99:
        raise RuntimeError(f"The two engines disagree: their logits correlate at {correlation:.3f}.")


def report(name: str, threads: int, rounds: int, bandwidth: float, memory: list[float]) -> None:
    folder, file = checkpoint(name), FOLDER / f"{name}.gguf"
    if not file.exists():
        to_gguf.convert(folder, file)
    model = sf.load(folder, dtype="bfloat16", kernels="native")
    peers = [Peer(file, 1, 1024, threads, flash) for flash in (True, False)]
    check_agreement(model, peers[0])
    print(f"\n{name}, {model.kernels}, tokens a second\n{'':22}  scanfold  llama.cpp  ratio  bandwidth")
    for title, case in CASES.items():
        runs: dict[str, Callable[[], float]] = {
            "generate": functools.partial(in_generate, model, case, 1024),
            "flash": functools.partial(in_llama_cpp, peers[0], case),
            "step loop": functools.partial(in_step_loop, model, case, 1024),
            "no flash": functools.partial(in_llama_cpp, peers[1], case),
        }
        best = machine.best_of(runs, rounds + 1)  # the first round compiles
        peer = max(best.pop("flash"), best.pop("no flash"))
        for way, speed in best.items():
            share = f"{speed * nbytes(model) / bandwidth:11.0%}" if case.width == 1 else ""
            print(f"{title + ', ' + way:22}{speed:10.1f}{peer:11.1f}{speed / peer:7.2f}{share}", flush=True)
    for peer_model in peers:
        peer_model.close()

    best = machine.best_of(
        {n: functools.partial(in_generate, model, CASES["decode"], n) for n in (512, 8192)}, rounds + 1
    )
    print(f"decode at max_len 8192 runs at {best[8192] / best[512]:.2f} times the speed at 512")
    peak, weights, state = (size / 1e6 for size in memory)
    print(f"peak memory {peak:.0f} MB, for {weights:.0f} MB of weights and {state:.0f} MB of state")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"default: {' '.join([*PUBLISHED, *SIZED])}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["SCANFOLD_THREADS"] = str(args.threads)
    FOLDER.mkdir(parents=True, exist_ok=True)
    bandwidth = machine.bandwidth(args.threads)
    print(f"jax {jax.__version__}, {args.threads} threads, measured memory bandwidth {bandwidth / 1e9:.1f} GB/s")
    for name in args.models or [*PUBLISHED, *SIZED]:
        report(name, args.threads, args.rounds, bandwidth, machine.peak_memory(MEMORY_PROBE, str(checkpoint(name))))


if __name__ == "__main__":
    main()
