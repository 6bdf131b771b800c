"""`scanfold batch`: a file of prompts to a file of replies, which a later run can take up where this one stopped."""

import collections
import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import xxhash
from filelock import FileLock, Timeout
from tqdm import tqdm

import scanfold as sf

JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
SAMPLING_KEYS = [field.name for field in dataclasses.fields(sf.Sampling) if field.name != "logit_bias"]
KEYS = ["id", "prompt", "messages", "tools", "max_new_tokens", "stop", *SAMPLING_KEYS]
QUEUED_PER_SLOT = 16  # so that one long reply does not leave the other slots idle


class Line(NamedTuple):
    number: int  # in the file, or the place in a JSON array
    text: str  # JSON

    @property
    def heading(self) -> dict[str, Any]:
        """How its record begins. The digest shows a later run that the input is still the same."""
        return {"line": self.number, "input": xxhash.xxh3_64_hexdigest(self.text.encode(errors="replace"))}


def read_lines(path: Path) -> list[Line]:
    """JSON Lines or a JSON array if the name says so, and otherwise one prompt a line."""
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")  # a line that is not UTF-8 fails alone
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    lines = [Line(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if path.suffix.lower() not in JSON_SUFFIXES:
        return [Line(number, json.dumps(line)) for number, line in lines]
    if not text.lstrip().startswith("["):
        return lines
    try:
        return [Line(number, json.dumps(item)) for number, item in enumerate(json.loads(text), 1)]
    except (ValueError, RecursionError) as error:
        if path.suffix.lower() != ".json":
            return lines
        raise ValueError(f"{path} begins as a JSON array but is not one ({error}). Correct it.") from None


def _lowered(pairs: Any) -> dict[str, Any]:
    if not isinstance(pairs, dict):
        raise ValueError('Expected an object, as in {"prompt": "Hi"} or {"messages": [{"role": "user", ...}]}.')
    if len(lowered := {key.lower(): value for key, value in pairs.items()}) < len(pairs):
        raise ValueError("Two keys differ only in their letter case. Keep one.")
    return lowered


@dataclasses.dataclass
class Job:
    engine: sf.Engine
    tokenizer: sf.Tokenizer
    raw: bool
    system: str | None
    defaults: dict[str, Any]  # for the keys that a line leaves out

    def submit(self, line: Line) -> tuple[dict[str, Any], sf.Request | None]:
        """The start of the line's record, and its request unless it is bad."""
        record = line.heading
        try:
            item = json.loads(line.text)
            fields = _lowered({"prompt": item} if isinstance(item, str) else item)
            record |= {"id": fields["id"]} if "id" in fields else {}
            if unknown := fields.keys() - KEYS:
                raise ValueError(f"There is no key {min(unknown)!r:.80}. Use {', '.join(KEYS)}.")
            fields = self.defaults | {key: value for key, value in fields.items() if value is not None}
            sampling = sf.Sampling(**{key: fields[key] for key in SAMPLING_KEYS})
            return record, self.engine.submit(
                self._ids(fields), sampling, fields["max_new_tokens"], None, fields["stop"]
            )
        except json.JSONDecodeError as error:
            return record | {"error": f"This is not JSON: {error.msg}, at column {error.colno}."}, None
        except (ValueError, TypeError, RecursionError) as error:
            return record | {"error": str(error)}, None

    def _ids(self, fields: dict[str, Any]) -> list[int]:
        prompt, messages = fields.get("prompt"), fields.get("messages")
        if not (isinstance(prompt, str) and prompt and messages is None) and not (
            isinstance(messages, list) and prompt is None
        ):
            raise ValueError('Give either "prompt", as text that is not empty, or "messages", as a list.')
        if prompt and self.raw:
            return self.tokenizer.encode(prompt)
        chat = [{"role": "user", "content": prompt}] if messages is None else list(map(_lowered, messages))
        if self.system is not None and not any(message.get("role") == "system" for message in chat):
            chat.insert(0, {"role": "system", "content": self.system})
        return self.tokenizer.chat(chat, fields.get("tools"))

    def records(self, lines: list[Line]) -> Iterator[dict[str, Any]]:
        """One for each line, in order."""
        queued: collections.deque[tuple[dict[str, Any], sf.Request | None]] = collections.deque()
        for line in lines:
            queued.append(self.submit(line))
            while queued and (len(queued) > QUEUED_PER_SLOT * self.engine.sizes.slots or line is lines[-1]):
                yield _completed(*queued.popleft())


def _completed(record: dict[str, Any], request: sf.Request | None) -> dict[str, Any]:
    try:
        if request is None:
            return record
        result = request.result()
    except ValueError as error:
        return record | {"error": str(error)}
    names = "text", "finish_reason", "prompt_tokens", "cached_tokens"
    return record | {name: getattr(result, name) for name in names} | {"reply_tokens": len(result.tokens)}


def _finished(target: Path, lines: list[Line]) -> tuple[int, int]:
    """How many lines have a whole record, and the bytes of those records."""
    *whole, cut = target.read_bytes().split(b"\n") if target.exists() else [b""]
    starts = (json.dumps(line.heading)[:-1].encode() for line in lines)
    ours = all(record.startswith(next(starts, b"\n")) for record in whole)
    if not ours or not (cut.startswith(start := next(starts, b"\n")) or start.startswith(cut.rstrip(b"\0"))):
        raise ValueError(f"{target} holds something other than replies to this input. Name another file, or remove it.")
    return len(whole), sum(map(len, whole)) + len(whole)


def _write(records: Iterator[dict[str, Any]], file: TextIO, done: int, total: int) -> int:
    errors = 0
    for record in tqdm(records, total=total, initial=done, unit="line", disable=None):
        print(json.dumps(record, ensure_ascii=False), file=file, flush=True)
        errors += "error" in record
    return errors


def run(source: Path, target: Path, start: Callable[[], Job]) -> str:
    """Both files are checked before `start` loads the model. Returns a summary."""
    lines, errors = read_lines(source), 0
    try:
        with FileLock(lock := target.with_name(f".{target.name}.lock"), timeout=0):
            done, size = _finished(target, lines)
            with target.open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
                file.truncate(size)
                if done < len(lines):
                    with (job := start()).engine:
                        errors = _write(job.records(lines[done:]), file, done, len(lines))
            lock.unlink(missing_ok=True)
    except Timeout:
        raise ValueError(f"Another run is writing {target}. Wait for it, or name another file.") from None
    return f"{len(lines) - done} records written, {errors} of them errors; {done} were there already."
