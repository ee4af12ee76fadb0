"""Streams the records of text, JSON Lines, CSV and Parquet files."""

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizing import BadInputError, tables

PIECE = 1 << 18
LONGEST_LINE = 1 << 26
HEAD = 1 << 12
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
OTHER_FORMATS = {
    "compressed with zstd": rb"\x28\xb5\x2f\xfd",
    "compressed with xz": rb"\xfd7zXZ\0",
    "compressed with bzip2": rb"BZh\d1AY&SY",
    "a zip archive or an Office file": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "a tar archive": rb"(?s:.{257})ustar[ \0]",
    "an Arrow file": rb"ARROW1\0|\xff\xff\xff\xff",
    "a PDF file": rb"%PDF-\d",
    "an RTF file": rb"\{\\rtf",
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@dataclass
class Record:
    """The fields of a line or row, or else a piece of a text file."""

    place: str
    fields: dict[str, Any] | None = None
    piece: str = ""
    is_last_piece: bool = False
    # Parquet fills in null for the keys that only other objects have.
    has_filled_nulls: bool = False


@dataclass
class Reader:
    # Those by which a record is known.
    keys: Collection[str]
    only_fields: bool = False
    only_text: bool = False

    def read(self, files: list[Path]) -> Iterator[Record]:
        for path in files:
            try:
                yield from self.read_file(path)
            except UnicodeError as error:
                raise BadInputError(f"'{path}' is not UTF-8 text; convert it") from error
            except (EOFError, ValueError, gzip.BadGzipFile, zlib.error) as error:
                raise BadInputError(f"'{path}' is damaged: {error}") from error

    def read_file(self, path: Path) -> Iterator[Record]:
        with path.open("rb") as file:
            if file.peek(4).startswith(b"PAR1") and not self.only_text:
                yield from read_parquet(path)
                return
            text = open_text(path, file)
            head = text.read(HEAD)
            if "\0" in head:
                raise BadInputError(f"'{path}' has a NUL byte, so it is no text, nor is it Parquet")
            suffixes = suffixes_of(path)
            if self.only_text:
                yield from read_text(path, head, text)
            elif suffixes & {".jsonl", ".json", ".ndjson"} or JSON_START.match(head):
                yield from read_lines(path, lines_of(path, head, text))
            elif suffixes & {".csv", ".tsv"} or tables.is_header(head.split("\n")[0], self.keys):
                usual = "\t" if ".tsv" in suffixes else ","
                rows = tables.read_rows(str(path), lines_of(path, head, text), self.keys, usual)
                for place, cells in rows:
                    # An empty answer in a table is a missing one, not one to learn.
                    kept = {
                        key: cell for key, cell in cells.items() if cell or not self.only_fields
                    }
                    yield Record(place, kept)
            elif self.only_fields:
                yield from read_lines(path, lines_of(path, head, text))
            elif suffixes & {".xml", ".yaml", ".yml"}:
                raise BadInputError(
                    f"'{path}' would be one document, markup and all; convert it to JSON Lines, "
                    "or pass --plain"
                )
            else:
                yield from read_text(path, head, text)


def suffixes_of(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes}


def holds_records(path: Path, keys: Collection[str]) -> bool:
    """Whether it is named as a file of records, and if it is JSON or CSV, has one of `keys`."""
    suffixes = suffixes_of(path)
    if suffixes & {".jsonl", ".ndjson", ".parquet"}:
        return True
    if not suffixes & {".json", ".csv", ".tsv"}:
        return False
    try:
        with path.open("rb") as file:
            head = open_text(path, file).read(16 * HEAD)
    except (BadInputError, EOFError, ValueError, OSError, zlib.error):
        return True  # and reading it says what is wrong
    if ".json" in suffixes:
        return any(re.search(rf'"{re.escape(key)}"\s*:\s*["\[]', head) for key in keys)
    return any(tables.separator_of(line, keys) for line in head.split("\n")[:5])


def open_text(path: Path, file: io.BufferedReader) -> io.TextIOBase:
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    start = stream.peek(512)
    if start.startswith(LFS_POINTER):
        raise BadInputError(f"'{path}' is a Git LFS pointer; fetch the file with git lfs pull")
    for kind, pattern in OTHER_FORMATS.items():
        if re.match(pattern, start):
            raise BadInputError(f"'{path}' is {kind}; make text, JSON Lines or Parquet of it")
    wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(stream, encoding="utf-16" if wide else "utf-8-sig")


def read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow.parquet  # slow, and seldom needed

    batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
    rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
    for number, row in enumerate(rows, 1):
        yield Record(f"'{path}', row {number}", row, has_filled_nulls=True)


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


def read_lines(path: Path, lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        place = f"'{path}', line {number}"
        if line.isspace():
            continue
        try:
            fields = parse_json(line)
            if "\\ud" in line or "\\uD" in line:
                json.dumps(fields, ensure_ascii=False).encode()
        except BadInputError as error:
            raise BadInputError(f"{place}: {error}") from error
        except UnicodeError as error:
            raise BadInputError(f"{place} has half of a surrogate pair") from error
        except (ValueError, RecursionError):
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
