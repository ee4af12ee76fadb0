"""Reads CSV and TSV through `datasets`, with the separator that the header shows."""

import contextlib
import csv
import glob
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenizing import BadInputError
from tokenizing.library import datasets_library

SEPARATORS = ",\t;|"
# Spreadsheets leave empty cells beyond the header's end.
SPARE_CELLS = 16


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
    name: str, lines: Iterator[str], keys: Collection[str], usual: str, remedy: str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row with its place. `usual` separates where the header has one column."""
    number, header = 1, next(lines, "")
    while header and re.fullmatch(r"sep=.\s*|[\s,;|]*", header):
        number, header = number + 1, next(lines, "")
    if not header:
        return
    separator = separator_of(header, keys)
    if separator is None:
        found = names_in(header.strip()[:400], max(SEPARATORS, key=header.count))
        raise BadInputError(f"'{name}', line {number} names the columns {found}; {remedy}")
    delimiter = separator if separator in header else usual
    # Files with these separators are often written with no quoting at all.
    may_be_unquoted = delimiter in "\t|" and '"' not in header
    spelling = {key.lower(): key for key in keys}
    titles: list[str] = []
    columns: list[str] = []
    for place, cells in placed_cells(name, number, header, lines, delimiter):
        if not titles:
            titles = [cell.strip() for cell in cells]
            columns = [spelling.get(title.lower(), title.lower()) for title in titles]
            if twice := [each for each in columns if each and columns.count(each) > 1]:
                raise BadInputError(f"{place} names the column '{twice[0]}' twice")
        elif any(map(str.strip, cells)):
            if may_be_unquoted:
                check_quotes(place, delimiter.join(cells), delimiter, len(columns))
            check_cells(place, cells, titles)
            yield place, dict(zip(columns, cells, strict=False))


def placed_cells(
    name: str, number: int, header: str, lines: Iterable[str], delimiter: str
) -> Iterator[tuple[str, list[str]]]:
    """The cells of all rows as text, from the header's on, which is in line `number`."""
    datasets = datasets_library()
    csv.field_size_limit(1 << 26)
    dialect: dict[str, Any] = {
        "delimiter": delimiter,
        "skipinitialspace": delimiter + " " in header,
    }
    numbers = [str(n) for n in range(header.count(delimiter) + 1 + SPARE_CELLS)]
    # The library takes no stream, and reads a file's name as a pattern and as its compression.
    with tempfile.TemporaryDirectory(prefix="tandem-table-") as scratch:
        copy = Path(scratch, "table.csv")
        with copy.open("w", encoding="utf-8") as file:
            file.writelines([delimiter.join(numbers), "\n", header])
            file.writelines(lines)
        table = datasets.IterableDataset.from_csv(
            glob.escape(str(copy)),
            cache_dir=scratch,
            # Or else "007" would be 7, and "None" and "NA" would be missing.
            features=datasets.Features(dict.fromkeys(numbers, datasets.Value("string"))),
            na_filter=False,
            skip_blank_lines=False,
            engine="python",  # the other one drops stray quotes, and fills up short rows
            encoding="utf-8",
            **dialect,
        )
        before = number - 2
        try:
            for batch in table.with_format("arrow").iter(1000):
                for row in zip(*batch.to_pydict().values(), strict=True):
                    cells = [cell for cell in row if cell is not None]
                    yield f"'{name}', line {number}", cells
                    number += 1 + sum(cell.count("\n") for cell in cells)
        except (ValueError, csv.Error) as error:
            raise BadInputError(
                f"'{name}', line {before + line_of_fault(copy, len(numbers), dialect)} is no row "
                f"of a table ({str(error).partition(' in line')[0]}); put a text with a quote or a "
                "separator in double quotes, and double its own"
            ) from error


def line_of_fault(path: Path, width: int, dialect: dict[str, Any]) -> int:
    """The library's errors name no line."""
    passed = 0
    with path.open(encoding="utf-8") as file, contextlib.suppress(csv.Error):
        reader = csv.reader(file, strict=True, **dialect)
        for cells in reader:
            if len(cells) > width:
                break
            passed = reader.line_num
    return passed + 1


def check_quotes(place: str, row: str, delimiter: str, width: int) -> None:
    spanned = list(filter(str.strip, row.split("\n")))
    if len(spanned) > 1 and all(line.count(delimiter) + 1 == width for line in spanned):
        raise BadInputError(
            f"{place} opens a quote that joins {len(spanned)} lines, each of which could be a row. "
            "If they are rows, put a text with a quote in double quotes, and double its own; if "
            "they are one, put the header's names in double quotes"
        )


def check_cells(place: str, cells: list[str], titles: list[str]) -> None:
    if len(cells) < len(titles) or any(cells[len(titles) :]):
        raise BadInputError(
            f"{place} has {len(cells)} cells, but the header has {len(titles)}; put a text with a "
            "separator or a line break in double quotes"
        )
    if [cell.strip() for cell in cells] == titles:
        raise BadInputError(f"{place} repeats the header; remove it")
