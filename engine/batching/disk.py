"""A folder of checksummed entries under a size limit, which several processes may share. It fails only by missing."""

import contextlib
import os
import shutil
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from scanfold.cache.names import nbytes
from scanfold.engine.files import PARTIAL, Format
from scanfold.engine.source import Name

FORMAT = Format("prefix", 1)
SUFFIX = ".prefix"
MOST_UNWRITTEN = 1 << 30  # bytes
LOCK_SECONDS = 30


def _warn(problem: str) -> None:
    warnings.warn(f"{problem} The prefix cache on disk will miss, which costs only time.", RuntimeWarning, stacklevel=1)


class Folder:
    """Entries are written by a thread of their own, under a lock. Reading takes no lock, since they never change."""

    def __init__(self, path: Name, limit: int) -> None:
        self.path, self.limit = Path(path).expanduser().absolute() / "prefixes", limit
        self._lock = FileLock(self.path / "lock", timeout=LOCK_SECONDS, mode=0o600)
        self._writer = ThreadPoolExecutor(1, "scanfold-disk")
        self._unwritten: dict[str, tuple[Future[None], int]] = {}
        try:
            self._make()
            with self._lock:
                for leftover in self.path.glob(f".*{PARTIAL}"):  # nobody is writing, so its writer was killed
                    shutil.rmtree(leftover)
                    _warn(f"An entry in {self.path} was never finished.")
                self._trim()
        except OSError as error:
            _warn(f"{self.path} cannot be used ({error}).")

    def _make(self) -> None:
        for folder in self.path.parent, self.path:
            folder.mkdir(0o700, parents=True, exist_ok=True)

    def _file(self, key: str) -> Path:
        return self.path / (key + SUFFIX)

    def __contains__(self, key: str) -> bool:
        self._unwritten = {name: job for name, job in self._unwritten.items() if not job[0].done()}
        return key in self._unwritten or os.path.exists(self._file(key))

    @property
    def has_room(self) -> bool:
        """Whether the writer is keeping up."""
        return sum(size for job, size in self._unwritten.values() if not job.done()) < MOST_UNWRITTEN

    def read(self, key: str, layout: Sequence[tuple[tuple[int, ...], Any]]) -> list[np.ndarray] | None:
        """Arrays of these shapes and dtypes, or None. A damaged entry is removed, so that it can be written again."""
        if key in self._unwritten:
            self._unwritten[key][0].exception()  # waits
        file = self._file(key)
        try:
            header, tensors = FORMAT.read(file)
            arrays = [tensors.get(str(index), np.zeros(())) for index in range(len(layout))]
            if header.get("key") != key or [(x.shape, x.dtype) for x in arrays] != list(layout):
                raise FORMAT.damaged(file, "it holds something else")
        except FileNotFoundError:  # another process made room
            return None
        except (ValueError, OSError) as error:
            with contextlib.suppress(OSError):
                file.unlink()
            _warn(str(error).removesuffix(" Make it again."))
            return None
        return arrays

    def write(self, entries: dict[str, tuple[list[Any], int]], used: Sequence[str]) -> None:
        """Later, store so many items of each entry's arrays. Of the `used` keys, the last is trimmed first."""
        job = self._writer.submit(self._write, entries, used)
        self._unwritten |= {key: (job, nbytes(arrays)) for key, (arrays, _) in entries.items()}

    def _write(self, entries: dict[str, tuple[list[Any], int]], used: Sequence[str]) -> None:
        try:
            self._make()
            with self._lock:
                for key, (arrays, count) in entries.items():
                    tensors = {str(index): np.asarray(x)[:count] for index, x in enumerate(arrays)}
                    FORMAT.write(self._file(key), {"key": key}, tensors)
                    self._file(key).chmod(0o600)
                now = time.time_ns()
                for age, key in enumerate(used):
                    with contextlib.suppress(FileNotFoundError):
                        os.utime(self._file(key), ns=(now - 1000 * age,) * 2)
                if entries:
                    self._trim()
        except OSError as error:
            _warn(f"An entry could not be written to {self.path} ({error}).")

    def _trim(self) -> None:
        files, total = [], 0
        for file in self.path.glob(f"*{SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                files.append(((status := file.stat()).st_mtime_ns, status.st_size, file))
        for _, size, file in sorted(files, reverse=True):
            if (total := total + size) > self.limit:
                file.unlink(missing_ok=True)

    def close(self) -> None:
        self._writer.shutdown()
