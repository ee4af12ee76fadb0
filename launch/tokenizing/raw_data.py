"""Tells a --data that needs tokenizing from one that tandem-lm reads as it is."""

import glob
import os
import re
from pathlib import Path

from tokenizing import BadInputError, hub_data
from tokenizing.files import ARROW, DAMAGE, PARQUET, UTF_16, ZSTD, unpacked, unpacked_name
from tokenizing.folders import Part, files_of, walk
from tokenizing.roles import held_out

TOKENS = re.compile(r".*\.(bin|npy|idx)|chat_\d+\.safetensors")
BRACES = re.compile(r"\{([^{}]*(?:,|\.\.)[^{}]*)\}")


def raw_inputs(data: str) -> list[str] | None:
    """The files, folders or data set that it names; None for tokens, or if there are none."""
    if "://" in data or Path(data + ".idx").exists():
        return None
    if hub_data.is_name(data):
        return [data]
    paths = [Path(data)] if Path(data).exists() else matches_of(data)
    files = [each for path in paths for each in (walk(path) if path.is_dir() else [path])]
    if not any(map(Path.is_file, files)):
        return None
    if any(TOKENS.fullmatch(unpacked_name(path).name) for path in files):
        return None
    return None if all(map(is_binary, files)) else [str(path) for path in paths]


def inputs_of(part: Part, inputs: list[str]) -> tuple[list[str], Part]:
    """Of a pattern's matches, those that are named as held out stay so beside the others.

    Returns the matches for `part`, and the part to take of each.
    """
    if len(inputs) == 1:
        return inputs, part
    paths = [Path(name).absolute() for name in inputs]
    common = os.path.commonpath([path.parent for path in paths])
    # A folder has the role that a file in it would have.
    names = [(path / "a.txt" if path.is_dir() else path).relative_to(common) for path in paths]
    if len(held_out(names)) in (0, len(set(names))):
        return inputs, part
    chosen = set(files_of(part, names))
    return [each for each, name in zip(inputs, names, strict=True) if name in chosen], Part.ANY


def is_binary(path: Path) -> bool:
    """As tandem-lm knows tokens that have no suffix."""
    try:
        with path.open("rb") as file:
            if ZSTD.match(file.peek(4)):
                return False
            start = unpacked(file).read(1 << 14)
    except DAMAGE:
        return False  # and reading it says what is wrong
    return b"\0" in start and not start.startswith((PARQUET, *ARROW, *UTF_16))


def matches_of(pattern: str) -> list[Path]:
    """By the rules of tandem-lm's patterns. A name that matches nothing stays, to be reported."""
    names = [name for part in pattern.split("::") for name in expanded(part)]
    found = (sorted(glob.glob(name)) or [name] for name in names)  # noqa: PTH207
    return [Path(name) for each in found for name in each]


def expanded(pattern: str) -> list[str]:
    if not (braces := BRACES.search(pattern)):
        return [pattern]
    words = braces[1].split(",")
    if numbers := re.fullmatch(r"(\d+)\.\.(\d+)(?:\.\.([1-9]\d*))?", braces[1]):
        first, last, step = int(numbers[1]), int(numbers[2]), int(numbers[3] or 1)
        if abs(last - first) > 1_000_000 * step:
            raise BadInputError(f"{braces[0]} names over a million files")
        width = max(len(end) if end.startswith("0") else 0 for end in numbers.group(1, 2))
        sign = 1 if first <= last else -1
        words = [str(n).zfill(width) for n in range(first, last + sign, step * sign)]
    elif letters := re.fullmatch(r"([a-zA-Z])\.\.([a-zA-Z])", braces[1]):
        words = [chr(n) for n in range(ord(letters[1]), ord(letters[2]) + 1)]
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    # Inner braces are expanded first, which gives the outer ones' other names more than once.
    return list(dict.fromkeys(name for word in words for name in expanded(before + word + after)))
