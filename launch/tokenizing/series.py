"""Finds a gap among numbered files, by the rules of data/storage/series.cpp."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tokenizing import BadInputError
from tokenizing.files import unpacked_name
from tokenizing.roles import ROLE, is_corpus

TOTAL = re.compile(r"(?:-of-|_of_|of)([0-9]+)")
MOST_SHARDS = 1_000_000
FEW = 16


@dataclass
class Series:
    """Names that differ in one number."""

    # Of the first file.
    before: str
    after: str
    # Equal for series that may divide one run of numbers, such as "train_" and "val_".
    family: tuple[str, str]
    # What "-of-00008" says.
    total: int
    # 0 unless zeros pad the numbers.
    width: int = 0
    numbers: set[int] = field(default_factory=set)

    def expected(self) -> range:
        """Empty if the numbers do not count shards, but are years, sizes, offsets or ids."""
        first, last, count = min(self.numbers), max(self.numbers), len(self.numbers)
        if self.total:
            first = int(first > 0 and last == self.total)
            return range(first, first + self.total if last <= self.total <= MOST_SHARDS else 0)
        if not self.width and first > 1:
            return range(0)
        if 1 < first <= count:
            first = 1
        most_missing = max(count, FEW if self.width and first <= 1 else 0)
        return range(first, last + 1 if last + 1 - first - count <= most_missing else 0)


def series_in(files: Iterable[Path]) -> dict[tuple[str, str], Series]:
    """A name is in one series for each of its numbers, as "part-03-00001.txt" is in two."""
    found: dict[tuple[str, str], Series] = {}
    for path in filter(is_corpus, files):
        name, after_year = unpacked_name(path).name, False
        for match in re.finditer("[0-9]+", name):
            start, digits, after = name[: match.start()], match[0], name[match.end() :]
            total = int(of[1]) if (of := TOTAL.match(after)) else 0
            is_date = after_year and len(digits) <= 2
            if int(digits) < 1 << 31 and (total or not (is_date or re.match("[A-Za-z]", after))):
                # What follows a total may be a hash, as in the names that Hugging Face gives.
                ending = str(total) if total else re.sub("[0-9]", "", after)
                before, family = str(path).removesuffix(path.name) + start, ROLE.sub("", start)
                new = Series(before, path.name[match.end() :], (family, ending), total)
                series = found.setdefault((before, ending), new)
                if len(digits) > 1 and digits[0] == "0":
                    series.width = len(digits)
                series.numbers.add(int(digits))
            if total:
                break
            after_year = is_date or (len(digits) == 4 and 1900 <= int(digits) < 2100)
    return found


def check_series(files: list[Path], present: Iterable[Path], fewest: int = 1) -> None:
    """A shard that is `present` and not among `files` is left out on purpose."""
    there = series_in([*files, *present])
    for key, series in series_in(files).items():
        numbers = there[key].numbers
        missing = set(series.expected()) - numbers
        if series.total in numbers:  # those with a total may count from 1
            missing.discard(0)
        for other in there.values() if missing else ():
            if other.family == series.family and other.numbers.isdisjoint(numbers):
                missing -= other.numbers
        if missing and len(series.numbers) >= fewest:
            name = series.before + str(min(missing)).zfill(series.width) + series.after
            may_be_last = missing == {0} and series.total
            raise BadInputError(
                f"'{name}' {f'(or number {series.total}) ' if may_be_last else ''}is missing from "
                "its numbered series; fetch it, or pass --allow-missing-shards"
            )
