"""Prints records as they are trained, with the counted tokens marked."""

import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any

from tokenizing import BadInputError, documents
from tokenizing.chat import Sample
from tokenizing.records import Record
from tokenizing.sources import field_of
from tokenizing.writing import Writer


class Preview:
    def __init__(self, writer: Writer, count: int) -> None:
        self.writer = writer
        self.count = count

    def print(self, records: Iterator[Record]) -> None:
        found = self.writer.conversations if self.writer.is_chat else self.documents
        shown = list(itertools.islice(found(records), self.count))
        if not shown:
            raise BadInputError("the input is empty")
        for record, samples in shown:
            for number, sample in enumerate(samples, 1):
                which = f", sequence {number} of {len(samples)}" * (len(samples) > 1)
                figures = f"{len(sample.ids):,} tokens, of which {sum(sample.mask[1:]):,} count"
                print(f"== {record.place}{which}: {figures}")
                print(marked(self.writer.tokenizer, sample))

    def documents(self, records: Iterator[Record]) -> Iterator[tuple[Record, list[Sample]]]:
        """A long text file is shown in pieces."""
        tokenizer, field = self.writer.tokenizer, field_of(self.writer.flags)
        for record in records:
            ids = [n for each in documents.encode(tokenizer, iter([record]), field) for n in each]
            if ids:
                yield record, [Sample(ids, [1] * len(ids))]


def marked(tokenizer: Any, sample: Sample) -> str:
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    form = "\033[32m«{}»\033[0m" if has_colour else "«{}»"
    result, before, end = "", "", 0
    for counts, run in itertools.groupby(sample.mask):
        end += len(list(run))
        # From the start, since some tokenizers drop the space before a first word.
        text = tokenizer.decode(sample.ids[:end], clean_up_tokenization_spaces=False)
        result += form.format(text[len(before) :]) if counts else text[len(before) :]
        before = text
    return result
