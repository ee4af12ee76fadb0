"""The command line of launch/tokenize, and the part of it that launch/train has too."""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from tokenizing import BadInputError
from tokenizing.columns import PLACES, USUAL_ROLES

SHARD_TOKENS = 50_000_000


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


def one_of(choices: Collection[str]) -> Callable[[str], tuple[str, str]]:
    def pair(text: str) -> tuple[str, str]:
        choice, _, name = text.partition("=")
        if choice not in choices or not name:
            raise argparse.ArgumentTypeError(
                f"'{text}' must be one of {', '.join(choices)}, then = and its name in the data"
            )
        return choice, name

    return pair


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--chat", help="apply the chat template; count the assistant alone", action="store_true")
    add("--field", help="where documents have their text (default: text)", action=Once)
    add("--plain", help="read each file as one document, whatever it holds", action="store_true")
    add(
        "--column",
        help=f"where conversations have their {', '.join(PLACES)}; may be repeated",
        type=one_of(PLACES),
        metavar="PLACE=NAME",
        **repeated,
    )
    add(
        "--role",
        help=f"what conversations call the {', '.join(USUAL_ROLES)}; may be repeated",
        type=one_of(USUAL_ROLES),
        metavar="ROLE=NAME",
        **repeated,
    )
    add(
        "--ignore",
        help="leave this key out of conversations and their messages; may be repeated",
        metavar="KEY",
        **repeated,
    )
    add(
        "--skip-refused",
        help="leave out the conversations that are refused, and say how many",
        action="store_true",
    )


def check_reading_flags(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> None:
    if flags.chat + flags.plain + (flags.field is not None) > 1:
        parser.error("--chat, --field and --plain each say how to read the input; keep one")


def check_used(flags: argparse.Namespace, used: Collection[str]) -> None:
    """With a misspelt name, another column might be learnt in the place of the one meant."""
    given = [f"--column {place}={name}" for place, name in flags.column]
    given += [f"--role {role}={name}" for role, name in flags.role]
    given += [f"--field {flags.field}"] * (flags.field is not None)
    if idle := [each for each in given if each not in used]:
        raise BadInputError(f"{idle[0]} fits no record; correct the name, or drop the flag")


def parse_flags(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="launch/tokenize", description=description)

    def add(name: str, purpose: str, **options: Any) -> None:
        options.setdefault("action", Once)
        parser.add_argument(name, help=purpose, **options)

    add(
        "inputs",
        "or a folder, or a data set at Hugging Face as OWNER/NAME[/SUBSET][@REVISION][:SPLIT]",
        nargs="+",
        metavar="FILE",
    )
    add("--model", "a model's folder, or its name at Hugging Face", required=True)
    add("--out", "a new or empty folder for the shards", type=Path)
    add(
        "--show",
        "print the first N records as they are trained, with « and » around what counts",
        type=positive,
        metavar="N",
    )
    add_reading_flags(parser)
    add(
        "--allow-missing-shards", "take a numbered series although it has gaps", action="store_true"
    )
    add("--seq-len", "with --chat, report the conversations that are longer", type=positive)
    add("--shard-tokens", "tokens in a shard", type=positive, default=SHARD_TOKENS)
    flags = parser.parse_args()
    if not (flags.out or flags.show):
        parser.error("--out is missing; name a folder for the shards, or pass --show N")
    check_reading_flags(parser, flags)
    if flags.plain or flags.field is not None or (flags.out and not flags.chat):
        for name in ("column", "role", "ignore", "skip_refused"):
            if getattr(flags, name):
                parser.error(f"--{name.replace('_', '-')} needs --chat")
    return flags
