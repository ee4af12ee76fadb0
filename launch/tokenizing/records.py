"""Streams the records of a file, in whichever format it is.

JSON is parsed by `json` and not by `datasets`, whose loader changes values: it rounds numbers,
takes texts for dates, and in a column of mixed types turns the text "5" into a number.
"""

import io
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizing import BadInputError, arrow, tables
from tokenizing.files import ARROW, DAMAGE, PARQUET, is_saved_state, open_text, suffixes_of

PIECE = 1 << 18
LONGEST_LINE = 1 << 26
HEAD = 1 << 12
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
# An array, or an object that is spread over lines.
WHOLE_JSON = re.compile(r"\s*(\[|\{[ \t]*\n)")
SURROGATE = re.compile(r"\\u[dD]")


@dataclass
class Record:
    """The fields of a line or row, or else a piece of a text file."""

    place: str
    fields: dict[str, Any] | None = None
    piece: str = ""
    is_last_piece: bool = False


@dataclass
class Reader:
    # Those by which a record is known.
    keys: Collection[str]
    only_fields: bool = False
    only_text: bool = False
    # What to do about a table that has none of the keys.
    remedy: str = ""

    def read(self, files: Iterable[Path]) -> Iterator[Record]:
        for path in files:
            try:
                yield from self.read_file(path)
            except UnicodeError as error:
                raise BadInputError(f"'{path}' is not UTF-8 text; convert it") from error
            except DAMAGE as error:
                if isinstance(error, OSError) and error.errno:
                    raise
                raise BadInputError(f"'{path}' is damaged: {error}") from error

    def read_file(self, path: Path) -> Iterator[Record]:
        if is_saved_state(path) and not self.only_text:
            yield from numbered(path.parent, arrow.arrow_rows(path.parent))
            return
        with path.open("rb") as file:
            if (start := file.peek(8)).startswith((PARQUET, *ARROW)) and not self.only_text:
                rows_in = arrow.parquet_rows if start.startswith(PARQUET) else arrow.arrow_rows
                yield from numbered(path, rows_in(path))
                return
            text = open_text(path, file)
            head = text.read(HEAD)
            if "\0" in head:
                raise BadInputError(f"'{path}' has a NUL byte, so it is no text, nor is it Parquet")
            suffixes = suffixes_of(path)
            if self.only_text:
                yield from read_text(path, head, text)
            elif suffixes & {".jsonl", ".json", ".ndjson"} or JSON_START.match(head):
                yield from read_json(path, head, text)
            elif suffixes & {".csv", ".tsv"} or tables.is_header(head.split("\n")[0], self.keys):
                usual = "\t" if ".tsv" in suffixes else ","
                lines = lines_of(path, head, text)
                for place, cells in tables.read_rows(
                    str(path), lines, self.keys, usual, self.remedy
                ):
                    # An empty answer in a table is a missing one, not one to learn.
                    kept = {
                        key: cell for key, cell in cells.items() if cell or not self.only_fields
                    }
                    yield Record(place, kept)
            elif self.only_fields:
                yield from read_json(path, head, text)
            elif suffixes & {".xml", ".yaml", ".yml"}:
                raise BadInputError(
                    f"'{path}' would be one document, markup and all; convert it to JSON Lines, "
                    "or pass --plain"
                )
            else:
                yield from read_text(path, head, text)


def holds_records(path: Path, keys: Collection[str]) -> bool:
    """Whether it is named as a file of records, and if it is JSON or CSV, has one of `keys`."""
    suffixes = suffixes_of(path)
    if suffixes & {".jsonl", ".ndjson", ".parquet", ".arrow"} or is_saved_state(path):
        return True
    if not suffixes & {".json", ".csv", ".tsv"}:
        return False
    try:
        with path.open("rb") as file:
            head = open_text(path, file).read(16 * HEAD)
    except (BadInputError, *DAMAGE):
        return True  # and reading it says what is wrong
    if ".json" in suffixes:
        return any(re.search(rf'"{re.escape(key)}"\s*:\s*["\[]', head) for key in keys)
    return any(tables.separator_of(line, keys) for line in head.split("\n")[:5])


def numbered(path: Path, rows: Iterator[dict[str, Any]]) -> Iterator[Record]:
    return (Record(f"'{path}', row {number}", row) for number, row in enumerate(rows, 1))


def lines_of(path: Path, head: str, text: io.TextIOBase) -> Iterator[str]:
    first = io.StringIO(head + text.readline(LONGEST_LINE))
    lines = itertools.chain(first, iter(lambda: text.readline(LONGEST_LINE), ""))
    for number, line in enumerate(lines, 1):
        if len(line) >= LONGEST_LINE:
            raise BadInputError(f"'{path}', line {number} has over {LONGEST_LINE:,} characters")
        yield line


def with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise BadInputError(f"an object has the key '{max(fields, key=keys.count)}' twice")
    return fields


parse_json = json.JSONDecoder(object_pairs_hook=with_unique_keys).decode


def parse_at(place: str, text: str) -> Any:
    try:
        value = parse_json(text)
        if SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except BadInputError as error:
        raise BadInputError(f"{place}: {error}") from error
    except UnicodeError as error:
        raise BadInputError(f"{place} has half of a surrogate pair") from error
    except RecursionError as error:
        raise BadInputError(f"{place} is nested too deeply") from error
    return value


def read_json(path: Path, head: str, text: io.TextIOBase) -> Iterator[Record]:
    if not WHOLE_JSON.match(head):
        yield from read_lines(path, lines_of(path, head, text))
        return
    try:
        whole = parse_at(f"'{path}'", head + text.read())
    except json.JSONDecodeError as error:
        raise BadInputError(
            f"'{path}', line {error.lineno} is no JSON ({error.msg}); write one array of objects, "
            "or an object on each line. See also --plain"
        ) from error
    for number, fields in enumerate(whole if isinstance(whole, list) else [whole], 1):
        place = f"'{path}', record {number}"
        if not isinstance(fields, dict | str):
            raise BadInputError(f"{place} is neither an object nor a text. See also --plain")
        yield Record(place, fields if isinstance(fields, dict) else {"text": fields})


def read_lines(path: Path, lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        place = f"'{path}', line {number}"
        if line.isspace():
            continue
        try:
            fields = parse_at(place, line)
        except ValueError:
            fields = None
        if not isinstance(fields, dict):
            raise BadInputError(
                f"{place} is no JSON object; JSON Lines has one on each line. See also --plain"
            )
        yield Record(place, fields)


def read_text(path: Path, head: str, text: io.TextIOBase) -> Iterator[Record]:
    held = ""
    first = head + text.read(PIECE - len(head))
    for more in itertools.chain([first], iter(lambda: text.read(PIECE), "")):
        if "\0" in more:
            raise BadInputError(f"'{path}' has a NUL byte, so it is no text, nor is it Parquet")
        if held:
            cut = place_to_cut(held)
            yield Record(f"'{path}'", piece=held[:cut])
            held = held[cut:]
        held += more
    if held:
        yield Record(f"'{path}'", piece=held, is_last_piece=True)


def place_to_cut(text: str) -> int:
    """Before the last space between two letters, which no usual token spans; or else at the end."""
    place = len(text) - 1
    while (place := text.rfind(" ", 1, place)) > 0:
        if text[place - 1].isalpha() and text[place + 1].isalpha():
            return place
    return len(text)
