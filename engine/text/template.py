"""Chat templates come from strangers, and only a process of their own can bound their time and memory."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

SANDBOX = Path(__file__).with_name("sandbox.py")  # not imported, because Jinja would slow every start
SECONDS, MEMORY_BYTES, MOST_CHARACTERS = 5, 1 << 30, 1 << 26
TOO_MUCH = f"it needs more than {SECONDS} seconds, {MEMORY_BYTES >> 30} GiB or {MOST_CHARACTERS:,} characters"

_lock = threading.Lock()
_helpers: dict[int, subprocess.Popen[str]] = {}  # by the id of our own process, which a fork changes


@atexit.register
def _stop() -> None:
    if helper := _helpers.pop(os.getpid(), None):
        with contextlib.suppress(BrokenPipeError), helper:
            helper.kill()


def _ask(request: str) -> str:
    """The helper's line, which is empty if it died."""
    if os.getpid() not in _helpers or _helpers[os.getpid()].poll() is not None:
        _stop()
        command = [sys.executable, "-P", SANDBOX, *map(str, (SECONDS, MEMORY_BYTES, MOST_CHARACTERS))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        _helpers[os.getpid()] = subprocess.Popen(command, text=True, start_new_session=True, **pipes)  # type: ignore[call-overload]
    helper: Any = _helpers[os.getpid()]
    answer = ""
    try:
        with contextlib.suppress(BrokenPipeError):
            print(request, file=helper.stdin, flush=True)
            answer = helper.stdout.readline()
        return answer
    finally:
        if not answer:  # after Ctrl-C too, or the next caller would get this answer
            _stop()


def render(template: str, variables: dict[str, Any]) -> str:
    try:
        request = json.dumps([template, variables])
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"Messages, tools and template options must be plain JSON values ({error}).") from None
    with _lock:
        text, problem = json.loads(answer) if (answer := _ask(request)) else (None, None)
    if text is None:
        raise ValueError(
            f"The chat template failed: {problem or TOO_MUCH}. Check it, and the messages' roles and contents."
        )
    return text
