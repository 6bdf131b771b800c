"""Finding marks in text that may go on."""

import re
from collections.abc import Collection, Iterable


def any_of(marks: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))) or "(?!)")


def split_unsure(text: str, marks: Collection[str]) -> tuple[str, str]:
    """The text that is certain, and its longest end that more text could turn into a mark."""
    ends = range(max(len(text) - max(map(len, marks), default=0), 0), len(text))
    cut = next((i for i in ends if any(mark.startswith(text[i:]) for mark in marks)), len(text))
    return text[:cut], text[cut:]
