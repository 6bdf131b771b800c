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


def _answer(request: str, most_characters: int) -> tuple[str | None, str | None]:
    """The text, or else the problem, or neither past a limit."""
    try:
        template, variables = json.loads(request)
        text = _compile(template).render(variables)
    except MemoryError:
        return None, None
    except Exception as error:  # a template is a program, and can fail in any way
        return None, f"{error!s:.1000}" or type(error).__name__
    return (text if len(text) <= most_characters else None), None


if __name__ == "__main__":
    seconds, memory_bytes, most_characters = map(int, sys.argv[1:])
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # of CPU time; the signal ends this process wherever it is
        print(json.dumps(_answer(line, most_characters)), flush=True)
