"""Reads and rewrites the few flags of tandem-lm that launch/train acts on."""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tokenizing.flags import add_reading_flags, check_reading_flags


class JobFlags:
    """What it cannot make sense of it passes on, for tandem-lm to name the mistake."""

    def __init__(self, arguments: list[str], install: Callable[[], None]) -> None:
        parser = argparse.ArgumentParser(
            prog="launch/train",
            usage=argparse.SUPPRESS,
            description="launch/train also takes -n RANKS, --hostfile FILE, and for raw data:",
            add_help=False,
            allow_abbrev=False,
        )
        add_reading_flags(parser)
        self.reading, self.words = parser.parse_known_args(arguments)
        check_reading_flags(parser, self.reading)
        self.has_reading_flags = any(vars(self.reading).values())
        self.help = parser.format_help()
        self.settings: dict[str, Any] = {}
        if configs := self.values("--config"):
            self.settings = read_settings(Path(configs[-1]), install)

    def places(self, flag: str) -> Iterator[tuple[int, str]]:
        """Each word that holds a value of `flag`, and what stands before the value in it."""
        for number, word in enumerate(self.words):
            if word == flag and number + 1 < len(self.words):
                yield number + 1, ""
            elif word.startswith(flag + "="):
                yield number, flag + "="

    def values(self, flag: str) -> list[str]:
        """Those on the command line, or else those in --config."""
        given = [self.words[number].removeprefix(start) for number, start in self.places(flag)]
        setting = self.settings.get(flag, [])
        return given or [
            str(each) for each in (setting if isinstance(setting, list) else [setting])
        ]

    def is_on(self, flag: str) -> bool:
        return flag in self.words or "true" in map(str.lower, self.values(flag))

    def replace(self, flag: str, values: list[str]) -> None:
        if values == self.values(flag):
            return
        if places := list(self.places(flag)):
            for (number, start), value in zip(places, values, strict=True):
                self.words[number] = start + value
        else:
            self.words += [word for value in values for word in (flag, value)]


def read_settings(path: Path, install: Callable[[], None]) -> dict[str, Any]:
    if not path.is_file():  # a pipe is tandem-lm's to read
        return {}
    if sys.version_info >= (3, 11):  # noqa: UP036
        import tomllib
    else:
        install()
        import tomli as tomllib
    try:
        table = tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except (OSError, ValueError, RecursionError):
        return {}
    return {"--" + key.replace("_", "-"): value for key, value in table.items()}
