"""Reads CSV and TSV, with the separator that the header shows."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator

from tokenizing import BadInputError

SEPARATORS = ",\t;|"


def names_in(header: str, separator: str) -> list[str]:
    return [name.strip().strip('"').lower() for name in header.split(separator)]


def separator_of(header: str, keys: Collection[str]) -> str | None:
    """The one that makes a column of one of `keys`."""
    ranked = sorted(SEPARATORS, key=header.count, reverse=True)
    wanted = set(map(str.lower, keys))
    return next((each for each in ranked if wanted & set(names_in(header, each))), None)


def is_header(line: str, keys: Collection[str]) -> bool:
    """Whether a file that is not named as a table starts like one."""
    separator = separator_of(line, keys)
    return bool(separator and separator in line and not re.search(r"[,;|] ", line))


def read_rows(
    name: str, lines: Iterator[str], keys: Collection[str], usual: str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row with its place. `usual` separates where the header has one column."""
    skipped, header = 0, next(lines, "")
    while header and re.fullmatch(r"sep=.\s*|[\s,;|]*", header):
        skipped, header = skipped + 1, next(lines, "")
    if not header:
        return
    separator = separator_of(header, keys)
    if separator is None:
        raise BadInputError(
            f"'{name}' starts with {header.strip()[:80]!r}, but a table's first line must name a "
            f"column {' or '.join(map(repr, keys))}; see --field, --chat and --plain"
        )
    csv.field_size_limit(1 << 26)
    delimiter = separator if separator in header else usual
    # Files with these separators are often written with no quoting at all.
    may_be_unquoted = delimiter in "\t|" and '"' not in header
    parsed, raw = itertools.tee(itertools.chain([header], lines))
    reader = csv.reader(
        parsed, delimiter=delimiter, skipinitialspace=separator + " " in header, strict=True
    )
    place = f"'{name}', line {skipped + 1}"
    try:
        spelling = {key.lower(): key for key in keys}
        titles = [title.strip() for title in next(reader)]
        columns = [spelling.get(title.lower(), title.lower()) for title in titles]
        if twice := [each for each in columns if each and columns.count(each) > 1]:
            raise BadInputError(f"{place} names the column '{twice[0]}' twice")
        raw = itertools.islice(raw, reader.line_num, None)
        while True:
            before = reader.line_num
            place = f"'{name}', line {skipped + before + 1}"
            if (cells := next(reader, None)) is None:
                return
            spanned = list(filter(str.strip, itertools.islice(raw, reader.line_num - before)))
            are_rows = all(line.count(delimiter) + 1 == len(columns) for line in spanned)
            if may_be_unquoted and len(spanned) > 1 and are_rows:
                raise BadInputError(
                    f"{place} opens a quote that joins {len(spanned)} lines, each of which could "
                    "be a row. If they are rows, put a text with a quote in double quotes, and "
                    "double its own; if they are one, put the header's names in double quotes"
                )
            if not any(map(str.strip, cells)):
                continue
            if len(cells) < len(columns) or any(cells[len(columns) :]):
                raise BadInputError(
                    f"{place} has {len(cells)} cells, but the header has {len(columns)}; put a "
                    "text with a separator or a line break in double quotes"
                )
            if [cell.strip() for cell in cells] == titles:
                raise BadInputError(f"{place} repeats the header; remove it")
            yield place, dict(zip(columns, cells, strict=False))
    except csv.Error as error:
        raise BadInputError(
            f"{place} is no row of a table ({error}); put a text with a quote in double quotes, "
            "and double its own"
        ) from error
