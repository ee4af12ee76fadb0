"""Finds a text in what a template wrote, which may have trimmed, escaped or taken it apart."""

import json
import re

# Templates take texts apart at lines, at tags such as </think> and at switches such as /no_think.
SEAM = re.compile(r"</?\w+>|\n|/(?:no_)?think\b")


def squeezed(text: str) -> str:
    return "".join(text.lower().split())


def is_written(text: str, rendered: str) -> bool:
    if text.strip() in rendered:
        return True
    parts = [part.strip() for part in SEAM.split(text)]
    spellings = (
        parts,
        [json.dumps(part, ensure_ascii=False)[1:-1] for part in parts],
        [json.dumps(part)[1:-1] for part in parts],
        [repr(part)[1:-1] for part in parts],
    )
    there = squeezed(rendered)
    return any(all(squeezed(part) in there for part in each) for each in spellings)


def after_start(text: str, start: str) -> str | None:
    """The rest of `text`, if it begins with `start` but for white space."""
    if text.startswith(start):
        return text[len(start) :]
    pattern = "".join(r"\s*" + re.escape(letter) for letter in "".join(start.split()))
    match = re.match(pattern + r"\s*" * start[-1].isspace(), text)
    return text[match.end() :] if match else None
