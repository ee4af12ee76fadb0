"""Writes a folder of shards, with its description and a copy of the tokenizer."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from tokenizing import BadInputError, documents, note
from tokenizing.chat import ChatEncoder, Sample
from tokenizing.other_keys import check_document
from tokenizing.records import Record
from tokenizing.shards import ChatShards, TokenShards
from tokenizing.sources import Source, columns_of, field_of, reader_for
from tokenizing.tokenizer_files import copy_tokenizer, load_tokenizer, sample_vocabulary

# The figures to print, and the tokens to stop at.
Written = tuple[dict[str, int], list[int]]


class Writer:
    def __init__(
        self, flags: argparse.Namespace, model: Path, is_chat: bool, is_guessed: bool
    ) -> None:
        self.flags = flags
        self.model = model
        self.is_chat = is_chat
        self.checks_documents = is_guessed and not is_chat and flags.field is None
        self.unread_keys: set[str] = set()
        # What was left out. The folder keeps these, for launch/train to repeat.
        self.notes: list[str] = []
        self.tokenizer = load_tokenizer(flags.model, model)
        if is_chat and not self.tokenizer.chat_template:
            raise BadInputError(
                f"'{flags.model}' has no chat template; use an instruct model, or make tokens with "
                "one by launch/tokenize --chat, and train this model on those"
            )
        self.columns = columns_of(flags)
        self.encoder = ChatEncoder(self.tokenizer, self.columns)

    def used_flags(self) -> list[str]:
        return sorted(self.columns.used) if self.is_chat else [f"--field {field_of(self.flags)}"]

    def records(self, sources: list[Source]) -> Iterator[Record]:
        for source in sources:
            for record in source.read(reader_for(self.flags, self.is_chat)):
                if self.checks_documents:
                    self.unread_keys |= check_document(record, self.columns)
                yield record

    def note_left_out(self, text: str) -> None:
        self.notes.append(text)
        note(text)

    def conversations(self, records: Iterator[Record]) -> Iterator[tuple[Record, list[Sample]]]:
        refused, first, total = 0, "", 0
        for record in records:
            total += 1
            try:
                samples = self.encoder.encode(record)
            except BadInputError as error:
                if not self.flags.skip_refused:
                    hint = ". --skip-refused leaves out such records" * (total > 1)
                    raise BadInputError(f"{error}{hint}") from error
                refused, first = refused + 1, first or str(error)
            else:
                yield record, samples
        if refused and refused == total:
            raise BadInputError(f"all conversations are refused, first {first}")
        if refused:
            self.note_left_out(
                f"{refused:,} of {total:,} conversations are left out, first {first}"
            )

    def write(self, sources: list[Source], folder: Path) -> str:
        """Into an empty folder. Returns its figures, to print."""
        tokenizer = self.tokenizer
        write = self.write_conversations if self.is_chat else self.write_documents
        counts, stop_tokens = write(self.records(sources), folder)
        if counts["tokens"] == 0:
            raise BadInputError("the input is empty")
        if keys := ", ".join(sorted(self.unread_keys | self.encoder.unread_keys)[:20]):
            self.note_left_out(f"these keys of the records are not read: {keys}")
        description = {
            "tokenizer": self.flags.model,
            "chat": self.is_chat,
            **counts,
            "shards": len(list(folder.iterdir())),
            "start_token": tokenizer.bos_token_id,
            "stop_tokens": stop_tokens,
            "samples": sample_vocabulary(tokenizer),
            "read_with": self.used_flags(),
            "notes": self.notes,
        }
        if tokenizer.bos_token_id is None and (start := documents.start_tokens(tokenizer)):
            description["start_token"] = start[0]
        (folder / "tokens.json").write_text(json.dumps(description, indent=2) + "\n")
        copy_tokenizer(self.model, tokenizer, folder / "tokenizer")
        if counts.get("sequences") == counts.get("conversations"):
            counts.pop("sequences", None)
        return ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items())

    def largest_token(self) -> int:
        return int(max(self.tokenizer.get_vocab().values()))

    def write_documents(self, records: Iterator[Record], folder: Path) -> Written:
        shards = TokenShards(folder, self.largest_token(), self.flags.shard_tokens)
        for ids in documents.encode(self.tokenizer, records, field_of(self.flags)):
            shards.add(ids)
        shards.flush()
        end = self.tokenizer.eos_token_id
        return {"tokens": shards.total}, [] if end is None else [end]

    def write_conversations(self, records: Iterator[Record], folder: Path) -> Written:
        shards = ChatShards(folder, self.largest_token(), self.flags.shard_tokens)
        counts = {"conversations": 0, "sequences": 0, "counted_tokens": 0, "longest": 0}
        seq_len, overlong, first_overlong = self.flags.seq_len, 0, ""
        for record, samples in self.conversations(records):
            for sample in samples:
                shards.add(sample.ids, sample.mask)
                counts["counted_tokens"] += sum(sample.mask[1:])
            longest = max(len(sample.ids) for sample in samples) - 1
            counts["conversations"] += 1
            counts["sequences"] += len(samples)
            counts["longest"] = max(counts["longest"], longest)
            if seq_len and longest > seq_len:
                overlong += 1
                first_overlong = first_overlong or record.place
        shards.flush()
        if overlong:
            note(
                f"{overlong} conversations are longer than --seq-len {seq_len}, first "
                f"{first_overlong}. They are kept whole here; tandem-lm cuts off their ends"
            )
        return {"tokens": shards.total, **counts}, self.encoder.stop_tokens()
