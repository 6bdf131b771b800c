"""How each family writes a tool call. A parser gets the text between the marks, and raises ValueError if it is none."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

Schemas = Mapping[str, Mapping[str, Any]]  # of each tool's parameters, by its name
CONSTANTS = {"true": True, "false": False, "null": None}


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object

    @classmethod
    def of(cls, name: Any, arguments: Any) -> "Call":
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(name, str) or not re.fullmatch(r"[\w.:-]+", name) or not isinstance(arguments, dict):
            raise ValueError("A call needs a name and an object of arguments.")
        return cls(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _match(pattern: str, text: str) -> tuple[str, ...]:
    if not (found := re.fullmatch(pattern, text.strip(), re.DOTALL)):
        raise ValueError("This is not a call.")
    return found.groups()


def _between(text: str, opening: str, closing: str) -> list[str]:
    """The items of a text that has nothing else, apart from white space."""
    *items, rest = text.split(closing)
    if rest.strip():
        raise ValueError("An item is not closed.")
    return [_match(re.escape(opening) + "(.*)" + re.escape(closing), item + closing)[0] for item in items]


def _typed(name: str, values: list[tuple[str, str]], schemas: Schemas) -> Call:
    """Strings are written without quotes, so only the schema can tell 7 from "7"."""

    def typed(text: str, schema: Any) -> Any:
        options = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())] if isinstance(schema, dict) else []
        kinds = str([(x.get("type"), list(map(type, x.get("enum", ())))) for x in options if isinstance(x, dict)])
        if "str" in kinds and not ("null" in kinds and text in ("null", "None")):
            return text
        for read in json.loads, lambda text: _literal(ast.parse(text.strip(), mode="eval").body):
            try:
                return read(text)
            except (ValueError, SyntaxError):
                pass
        return text

    properties = schemas.get(name, {}).get("properties", {})
    return Call.of(name, {key: typed(text, properties.get(key)) for key, text in values})


def _literal(node: ast.expr) -> Any:
    class JsonNames(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return ast.Constant(CONSTANTS[name.id]) if name.id in CONSTANTS else name

    return ast.literal_eval(JsonNames().visit(node))


def hermes(text: str, schemas: Schemas) -> list[Call]:
    """`{"name": "f", "arguments": {"x": 1}}`"""
    call = json.loads(text)
    return [Call.of(call.get("name"), call.get("arguments", {}))]


LLAMA = '{"name":'


def llama(text: str, schemas: Schemas) -> list[Call]:
    """`{"name": "f", "parameters": {"x": 1}}`, with no mark but its own beginning."""
    call = json.loads(LLAMA + text)
    return [Call.of(call["name"], call.get("parameters"))]


def qwen(text: str, schemas: Schemas) -> list[Call]:
    """`<function=f> <parameter=x> 1 </parameter> </function>`, with each part on a line of its own."""
    name, body = _match("<function=([^>]*)>(.*)</function>", text)
    pairs = (item.partition(">")[::2] for item in _between(body, "<parameter=", "</parameter>"))
    return [_typed(name, [(key, value.removeprefix("\n").removesuffix("\n")) for key, value in pairs], schemas)]


def glm(text: str, schemas: Schemas) -> list[Call]:
    """`f <arg_key>x</arg_key> <arg_value>1</arg_value>`"""
    name, body = _match("([^<]*)(.*)", text)
    pairs = (item.partition("</arg_key>")[::2] for item in _between(body, "<arg_key>", "</arg_value>"))
    return [_typed(name.strip(), [(key, value.lstrip().removeprefix("<arg_value>")) for key, value in pairs], schemas)]


def python(text: str, schemas: Schemas) -> list[Call]:
    """`[f(x=1), g()]`, or one call on each line. It is only parsed, and never run."""
    lines, calls = [line.value if isinstance(line, ast.Expr) else line for line in ast.parse(text.strip()).body], []
    for node in lines[0].elts if len(lines) == 1 and isinstance(lines[0], ast.List) else lines:
        if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
            raise ValueError("This is not a call with named arguments.")
        name = ast.unparse(node.func)
        calls.append(Call.of(name, {keyword.arg: _literal(keyword.value) for keyword in node.keywords}))
    return calls


DEEPSEEK = BEGIN, SEPARATOR, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"  # noqa: RUF001


def deepseek(text: str, schemas: Schemas) -> list[Call]:
    """The name and the JSON around a separator. Before V3.1 the name comes after it, and the JSON is in a fence."""
    calls = []
    for item in _between(text, BEGIN, END):
        name, _, rest = item.partition(SEPARATOR)
        fenced = name == "function" and rest.rstrip().endswith("```")
        calls.append(Call.of(*(_match(r"(\S+)\s*```json(.*)```", rest) if fenced else (name, rest))))
    return calls


def write_hermes(call: Call) -> str:
    return f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}'


def write_python(call: Call) -> str:
    return f"[{call.name}({', '.join(f'{key}={value!r}' for key, value in json.loads(call.arguments).items())})]"


def write_deepseek(call: Call) -> str:
    return f"{BEGIN}{call.name}{SEPARATOR}{call.arguments}{END}"
