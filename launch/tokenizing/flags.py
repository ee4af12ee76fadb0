"""The command line of launch/tokenize."""

import argparse
from pathlib import Path
from typing import Any


class Once(argparse.Action):
    """Refuses a second value, which would replace the first."""

    given = False

    def __call__(
        self, parser: argparse.ArgumentParser, flags: Any, value: Any, name: str | None = None
    ) -> None:
        if self.given and value != (first := getattr(flags, self.dest)):
            parser.error(f"{name} is given twice, as '{first}' and '{value}'; keep one")
        self.given = True
        setattr(flags, self.dest, value)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_flags(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="launch/tokenize", description=description)

    def add(name: str, purpose: str, **options: Any) -> None:
        options.setdefault("action", Once)
        parser.add_argument(name, help=purpose, **options)

    add("inputs", "or a folder; may be gzipped", nargs="+", type=Path, metavar="FILE")
    add("--model", "a model's folder, or its name at Hugging Face", required=True)
    add("--out", "a new or empty folder for the shards", required=True, type=Path)
    add("--chat", "apply the chat template; count the assistant alone", action="store_true")
    add("--field", "without --chat, where records have their text (default: text)")
    add("--plain", "read each file as one document, whatever text it holds", action="store_true")
    add(
        "--ignore",
        "with --chat, leave this key out of records and messages; may be repeated",
        action="append",
        default=[],
        metavar="KEY",
    )
    add(
        "--allow-missing-shards", "take a numbered series although it has gaps", action="store_true"
    )
    add("--seq-len", "with --chat, report the conversations that are longer", type=positive)
    add("--shard-tokens", "tokens in a shard", type=positive, default=50_000_000)
    flags = parser.parse_args()
    if flags.chat + flags.plain + (flags.field is not None) > 1:
        parser.error("--chat, --field and --plain each say how to read the input; keep one")
    if flags.ignore and not flags.chat:
        parser.error("--ignore needs --chat")
    flags.field = "text" if flags.field is None else flags.field
    return flags
