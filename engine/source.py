"""The files of a checkpoint, in a folder or on the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

Name = str | os.PathLike[str]
MAX_TEXT_BYTES = 256 << 20
LFS_POINTER = b"version https://git-lfs."
ONLY_SAFETENSORS = "Use a checkpoint in safetensors format: GGUF is not supported, and pickles are never read."


class Source:
    """Fetches each file when it is first asked for, so a bad config is refused before any weights are downloaded."""

    def __init__(self, name: Name) -> None:
        self.name = os.fspath(name)
        path = Path(self.name).expanduser()
        self._folder = path if path.is_dir() else None
        self._revision: str | None = None
        if path.is_file():
            raise ValueError(f"{self.name} is a file. Give the folder that holds config.json. {ONLY_SAFETENSORS}")

    def find(self, file: str) -> Path | None:
        path = self._folder / file if self._folder else self._download(file)
        if path is None or not path.is_file():
            return None
        with path.open("rb") as opened:
            if opened.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ValueError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.")
        return path

    def _download(self, file: str) -> Path | None:
        try:
            return self._fetch(file)
        except errors.GatedRepoError:
            raise PermissionError(
                f"{self.name} is gated. Accept its terms on the hub, then run `hf auth login`."
            ) from None
        except (errors.HFValidationError, errors.HfHubHTTPError, errors.LocalEntryNotFoundError):
            if self._revision:
                raise ConnectionError(f"Could not download {file} of {self.name}. Check your connection.") from None
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the hub has no such model or cannot be reached. "
                "Check the name, your connection and, for a private model, `hf auth login`."
            ) from None

    def _fetch(self, file: str) -> Path | None:
        """The hub's cache keeps the list of a model's files too, so one that has loaded once needs no network."""
        path = hub.try_to_load_from_cache(self.name, file, revision=self._revision)
        if path is None and self._is_listed(file):
            path = hub.hf_hub_download(self.name, file, revision=self._revision)
        if not isinstance(path, str):
            return None
        self._revision = Path(path).parent.name  # every file from one commit
        return Path(path)

    def _is_listed(self, file: str) -> bool:
        for _ in range(2):
            try:
                return any(entry.path == file for entry in hub.get_cached_repo_tree(self.name, revision=self._revision))
            except errors.CachedRepoTreeNotFoundError:
                with hub.utils.disable_progress_bars():
                    hub.snapshot_download(self.name, revision=self._revision, allow_patterns="config.json")
        return False  # offline, with files that another program cached: those are all there is

    def require(self, file: str) -> Path:
        if path := self.find(file):
            return path
        other_format = f" {ONLY_SAFETENSORS}" * (file == "config.json")
        raise FileNotFoundError(f"{self.name} has no {file}. Download the whole checkpoint again.{other_format}")

    def text(self, file: str) -> str | None:
        if (path := self.find(file)) and path.stat().st_size > MAX_TEXT_BYTES:
            raise ValueError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB. Download it again.")
        try:
            return path.read_text(encoding="utf-8-sig") if path else None
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8. Save it as UTF-8.") from None

    def json(self, file: str, required: bool = False) -> dict[str, Any]:
        """The file's object, which is empty if an optional file is absent."""
        if required:
            self.require(file)
        text = self.text(file)
        try:
            value = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{file} of {self.name} is not valid JSON ({error}). Fix it or download it again."
            ) from None
        if not isinstance(value, dict):
            raise ValueError(f"{file} of {self.name} must hold a JSON object. Fix it or download it again.")
        return value
