"""What an input names, and whether that holds documents or conversations."""

import argparse
import contextlib
import itertools
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

from tokenizing import BadInputError, columns, documents, hub_data
from tokenizing.columns import Columns
from tokenizing.folders import Part, find_files
from tokenizing.library import datasets_library
from tokenizing.records import Reader, Record


@dataclass
class Source:
    # The files of each split.
    splits: dict[str, list[Path]]
    # The rows to take, as `datasets` writes them: "train[:10%]+extra". Empty for all.
    rows: str = ""

    def files(self) -> list[Path]:
        return [path for files in self.splits.values() for path in files]

    def read(self, reader: Reader) -> Generator[Record, None, None]:
        if "[" not in self.rows:
            yield from reader.read(self.files())
            return
        sizes = {name: sum(1 for _ in reader.read(files)) for name, files in self.splits.items()}
        try:
            ranges = datasets_library().ReadInstruction.from_spec(self.rows).to_absolute(sizes)
        except ValueError as error:
            raise BadInputError(f"the split '{self.rows}': {error}") from error
        for each in ranges:
            records = reader.read(self.splits[each.splitname])
            yield from itertools.islice(records, each.from_, each.to)


def columns_of(flags: argparse.Namespace) -> Columns:
    return Columns(flags.column, flags.role, flags.ignore)


def field_of(flags: argparse.Namespace) -> str:
    return "text" if flags.field is None else str(flags.field)


def reader_for(flags: argparse.Namespace, is_chat: bool | None) -> Reader:
    """With None, one for either kind."""
    if flags.plain:
        return Reader((), only_text=True)
    keys = columns_of(flags).keys()
    if is_chat:
        return Reader(keys, only_fields=True, remedy=columns.REMEDY)
    if is_chat is None:
        remedy = f"{columns.REMEDY}, or for documents pass --field NAME"
        return Reader([field_of(flags), *keys], remedy=remedy)
    return Reader([field_of(flags)], remedy=documents.REMEDY)


def find_sources(
    inputs: list[str], flags: argparse.Namespace, is_chat: bool | None, part: Part
) -> list[Source]:
    keys = reader_for(flags, is_chat).keys
    sources = []
    for is_name, group in itertools.groupby(inputs, hub_data.is_name):
        if is_name:
            sources += [Source(*hub_data.fetch(name, part)) for name in group]
        else:
            files = find_files([*map(Path, group)], keys, part, flags.allow_missing_shards)
            sources.append(Source({"": files}))
    return [source for source in sources if source.files()]


def holds_conversations(sources: list[Source], flags: argparse.Namespace) -> bool:
    """Judged by the first record. A later one of the other kind is refused."""
    if flags.chat or flags.plain:
        return bool(flags.chat)
    reader = reader_for(flags, None)
    whole = Source({"": [path for source in sources for path in source.files()]})
    with contextlib.closing(whole.read(reader)) as records:
        record = next(records, None)
    if record is None:
        raise BadInputError("the input is empty")
    if record.fields is None or flags.field in record.fields:
        return False
    if columns_of(flags).is_conversation(record.fields):
        return True
    if field_of(flags) not in record.fields:
        raise BadInputError(
            f"{record.place} has the columns {list(record.fields)}; {reader.remedy}"
        )
    return False
