"""How many threads the native kernels take."""

import os

import pytest

from scanfold.layers.kernels import library


def test_threads_follow_the_affinity_the_quota_and_the_variable(monkeypatch, tmp_path):
    monkeypatch.delenv("SCANFOLD_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4, 6, 8}, raising=False)
    monkeypatch.setattr(library, "QUOTA", tmp_path / "cpu.max")
    assert library.default_threads() == 5
    for quota, threads in ("max", 5), (250000, 3), (900000, 5):
        library.QUOTA.write_text(f"{quota} 100000\n")
        assert library.default_threads() == threads
    monkeypatch.setenv("SCANFOLD_THREADS", "7")
    assert library.default_threads() == 7
    monkeypatch.setenv("SCANFOLD_THREADS", "0")
    with pytest.raises(ValueError, match="positive whole number"):
        library.default_threads()
