"""Two real processes on loopback, with one device each."""

import contextlib
import json
import re
import socket
import subprocess
import sys

import pytest

from tests.servers import scripted, serving

SEEDED = "--seed", 3, "--max-new-tokens", 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture
def pair(monkeypatch, folder):
    """Starts process 1 of a command, and gives it and the flags for process 0."""
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "compiled"))

    @contextlib.contextmanager
    def start(*words):
        with socket.create_server(("127.0.0.1", 0)) as free:
            flags = "--mesh", "tensor=2", "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", 2
        with subprocess.Popen(command(*words, *flags, "--process", 1), stderr=subprocess.PIPE, text=True) as follower:
            try:
                yield follower, (*flags, "--process", 0)
            finally:
                follower.kill()

    return start


def command(*words):
    return [sys.executable, "-m", "scanfold", *map(str, words)]


@pytest.mark.filterwarnings("ignore:deprecated$")
def test_two_processes_serve_what_one_generates_and_a_death_ends_both(pair, folder, run, tmp_path):
    expected = run("generate", folder, "word " * 9, "--raw", *SEEDED).stdout.removesuffix("\n")
    options = "--max-batch", 1, "--chunk-size", 16, "--cache-dir", tmp_path
    with pair("serve", folder) as (follower, flags), serving(folder, folder / "compiled", *options, *flags) as server:
        for cached in 0, 32:
            reply = server.sdk.completions.create(model="m", prompt="word " * 9, seed=3, temperature=0.7, max_tokens=20)
            assert (reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens) == (expected, cached)
        follower.kill()
        assert server.process.wait(60) == 1 and "process 0 of 2 stopped" in server.process.stdout.read()


@pytest.mark.full
def test_generate_and_batch_and_the_death_of_process_0(pair, folder, run, tmp_path):
    (source := tmp_path / "in.txt").write_text("one\ntwo\n")
    run("batch", folder, source, tmp_path / "alone", *SEEDED)
    expected = run("generate", folder, "Hi", *SEEDED).stdout_bytes
    batch = "batch", folder, source, tmp_path / "together"
    for words in ("generate", folder, "Hi"), batch, batch:  # the last has nothing left to do
        with pair(*words) as (follower, flags):
            leader = subprocess.run(command(*words, *SEEDED, *flags), capture_output=True, timeout=200, check=True)
            assert follower.wait(60) == 0 and leader.stdout.endswith(expected if "Hi" in words else b"")
    alone, together = (
        [*map(json.loads, (tmp_path / name).read_bytes().splitlines())] for name in ("alone", "together")
    )
    assert together == alone and len(alone) == 2
    with pair("serve", folder) as (follower, flags), serving(folder, folder / "compiled", *flags) as server:
        server.process.kill()
        # JAX's own watch on the coordinator may be the first to notice.
        assert follower.wait(60) != 0 and re.search(
            "process 1 of 2 stopped|Terminating process", follower.stderr.read()
        )
