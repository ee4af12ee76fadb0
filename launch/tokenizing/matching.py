"""Finds a text in what a template wrote, which may have trimmed, escaped or rearranged it."""

import json
import re
from collections import Counter

TAG = re.compile(r"</?\w+>")
WORD = re.compile(r"\w+|\S")


def words(text: str) -> Counter[str]:
    return Counter(WORD.findall(text.lower()))


def is_written(text: str, rendered: str) -> bool:
    text = text.strip()
    if text in rendered:
        return True
    # Templates take texts apart at tags such as </think>, and write tags of their own.
    parts = [part.strip() for part in TAG.split(text)]
    spellings = (
        parts,
        [json.dumps(part, ensure_ascii=False)[1:-1] for part in parts],
        [json.dumps(part)[1:-1] for part in parts],
        [repr(part)[1:-1] for part in parts],
    )
    if any(all(part in rendered for part in each) for each in spellings):
        return True
    there = words(rendered)
    return any(words(" ".join(each)) <= there for each in spellings)


def after_start(text: str, start: str) -> str | None:
    """The rest of `text`, if it begins with `start` but for white space."""
    if text.startswith(start):
        return text[len(start) :]
    pattern = "".join(r"\s*" + re.escape(letter) for letter in "".join(start.split()))
    match = re.match(pattern + r"\s*" * start[-1].isspace(), text)
    return text[match.end() :] if match else None
