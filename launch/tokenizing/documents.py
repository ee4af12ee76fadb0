"""Turns documents into one stream of tokens, with the end-of-text token after each."""

import itertools
from collections.abc import Iterator
from typing import Any

from tokenizing import BadInputError
from tokenizing.columns import Columns
from tokenizing.records import Record

BATCH = 256
REMEDY = "name the column of the text with --field, or see --chat and --plain"


def encode(tokenizer: Any, source: Iterator[Record], field: str) -> Iterator[list[int]]:
    start, end_text = start_tokens(tokenizer), tokenizer.eos_token
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def before_end(text: str) -> str:
        """A text that has its end token already gets no second one."""
        bare = text.rstrip()
        return bare.removesuffix(end_text) if end_text and bare.endswith(end_text) else text

    def started(ids: list[int]) -> list[int]:
        return ids if ids[: len(start)] == start else start + ids

    for has_fields, group in itertools.groupby(source, lambda record: record.fields is not None):
        if has_fields:
            texts = filter(None, (before_end(text_of(record, field)) for record in group))
            while batch := list(itertools.islice(texts, BATCH)):
                yield from (started(ids) + end for ids in tokenize(tokenizer, batch))
            continue
        before = ""
        for record in group:
            piece = before_end(record.piece) if record.is_last_piece else record.piece
            yield (
                continued(tokenizer, before, piece)
                if before
                else started(tokenize(tokenizer, piece))
            )
            before = "" if record.is_last_piece else piece[-16:]
            if record.is_last_piece:
                yield end


def start_tokens(tokenizer: Any) -> list[int]:
    """Whatever the tokenizer itself puts before a text, such as Llama's start token."""
    marked, plain = tokenizer("a").input_ids, tokenize(tokenizer, "a")
    return list(marked[: marked.index(plain[0])])


def tokenize(tokenizer: Any, text: str | list[str]) -> Any:
    return tokenizer(text, add_special_tokens=False).input_ids


def continued(tokenizer: Any, before: str, piece: str) -> list[int]:
    """The tokens of `piece` in the middle of a text. Some tokenizers mark the start of each."""
    lead, joined = tokenize(tokenizer, before), tokenize(tokenizer, before + piece)
    return list(joined[len(lead) :] if joined[: len(lead)] == lead else tokenize(tokenizer, piece))


def text_of(record: Record, field: str) -> str:
    fields = record.fields or {}
    text = fields.get(field)
    if not isinstance(text, str):
        remedy = "see --chat" if Columns().is_conversation(fields) else REMEDY
        raise BadInputError(
            f"{record.place} has no text in '{field}', but has {list(fields)}; {remedy}"
        )
    return text
