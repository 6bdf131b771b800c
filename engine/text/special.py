"""A checkpoint's special tokens, which are spread over several of its files."""

from typing import Any

from scanfold.engine.source import Source


def named_tokens(source: Source) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, as text."""
    settings = source.json("special_tokens_map.json") | {
        name: value for name, value in source.json("tokenizer_config.json").items() if value is not None
    }
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _id_of(source: Source, token: str) -> int | None:
    # tokenizer.json is large, and tokenizer_config.json often has the answer.
    for number, added in (source.json("tokenizer_config.json").get("added_tokens_decoder") or {}).items():
        if added.get("content") == token:
            return int(number)
    added_tokens = source.json("tokenizer.json").get("added_tokens") or ()
    return next((added["id"] for added in added_tokens if added["content"] == token), None)


def eos_ids(source: Source) -> tuple[int, ...]:
    """Every id that any of the checkpoint's files calls an end of sequence."""
    config = source.json("config.json")
    found: list[Any] = []
    for settings in (config, config.get("text_config") or {}, source.json("generation_config.json")):
        value = settings.get("eos_token_id")
        found += value if isinstance(value, list) else [value]
    if token := named_tokens(source).get("eos_token"):
        found.append(_id_of(source, token))
    if bad := [value for value in found if value is not None and type(value) is not int]:
        raise ValueError(f"An eos_token_id of {source.name} is {bad[0]!r}. It must be an integer or a list of them.")
    return tuple(sorted({value for value in found if value is not None and value >= 0}))
