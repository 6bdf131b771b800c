"""The process that runs chat templates, in the dialect of Jinja that they are written for. It imports none of ours."""

import contextlib
import datetime
import functools
import json
import resource
import signal
import sys
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

SECONDS, MEMORY_BYTES, MOST_CHARACTERS = 5, 1 << 30, 1 << 26
TOO_MUCH = f"it needs more than {SECONDS} seconds, {MEMORY_BYTES >> 30} GiB or {MOST_CHARACTERS:,} characters"


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for trainers, and renders as its contents."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    extensions = [jinja2.ext.loopcontrols, _Generation]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form))
    return sandbox.from_string(template)


def _answer(request: str) -> tuple[str | None, str | None]:
    """The text, or else the problem."""
    try:
        template, variables = json.loads(request)
        text = _compile(template).render(variables)
    except Exception as error:  # a template is a program, and can fail in any way
        return None, TOO_MUCH if isinstance(error, MemoryError) else f"{error!s:.1000}"
    return (text, None) if len(text) <= MOST_CHARACTERS else (None, TOO_MUCH)


if __name__ == "__main__":
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)  # of CPU time; the signal ends this process wherever it is
        print(json.dumps(_answer(line)), flush=True)
