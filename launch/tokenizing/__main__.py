"""Turns text, JSON Lines, CSV or Parquet into token shards for tandem-lm."""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizing import BadInputError, documents
from tokenizing.chat import ChatEncoder
from tokenizing.flags import parse_flags
from tokenizing.folders import find_files
from tokenizing.records import Reader, Record
from tokenizing.shards import ChatShards, TokenShards
from tokenizing.tokenizer_files import copy_tokenizer, load_tokenizer, sample_vocabulary

# The figures to print, and the tokens to stop at.
Written = tuple[dict[str, int], list[int]]


def write_documents(
    flags: argparse.Namespace, tokenizer: Any, source: Iterator[Record], folder: Path
) -> Written:
    shards = TokenShards(folder, max(tokenizer.get_vocab().values()), flags.shard_tokens)
    for ids in documents.encode(tokenizer, source, flags.field):
        shards.add(ids)
    shards.flush()
    end = tokenizer.eos_token_id
    return {"tokens": shards.total}, [] if end is None else [end]


def write_conversations(
    flags: argparse.Namespace, tokenizer: Any, source: Iterator[Record], folder: Path
) -> Written:
    if not tokenizer.chat_template:
        raise BadInputError(f"--chat: '{flags.model}' has no chat template; use an instruct model")
    shards = ChatShards(folder, max(tokenizer.get_vocab().values()), flags.shard_tokens)
    encoder = ChatEncoder(tokenizer, flags.ignore)
    counts = {"conversations": 0, "sequences": 0, "counted_tokens": 0, "longest": 0}
    overlong, first_overlong = 0, ""
    for record in source:
        samples = encoder.encode(record)
        for sample in samples:
            shards.add(sample.ids, sample.mask)
            counts["counted_tokens"] += sum(sample.mask[1:])
        longest = max(len(sample.ids) for sample in samples) - 1
        counts["conversations"] += 1
        counts["sequences"] += len(samples)
        counts["longest"] = max(counts["longest"], longest)
        if flags.seq_len and longest > flags.seq_len:
            overlong += 1
            first_overlong = first_overlong or record.place
    shards.flush()
    if encoder.unread_keys:
        keys = ", ".join(sorted(encoder.unread_keys)[:20])
        print(f"tokenize: these keys of the records are not read: {keys}", file=sys.stderr)
    if overlong:
        print(
            f"tokenize: {overlong} conversations are longer than --seq-len {flags.seq_len}, first "
            f"{first_overlong}. They are kept whole here; tandem-lm cuts off their ends",
            file=sys.stderr,
        )
    return {"tokens": shards.total, **counts}, encoder.stop_tokens()


def check_out(out: Path) -> None:
    real = out.resolve()
    if real.exists() and (not real.is_dir() or any(real.iterdir())):
        raise BadInputError(f"--out: '{out}' exists and is not an empty folder")
    for folder in real.parents:
        if (folder / "manifest.json").exists() and (folder / "rank-00000.safetensors").exists():
            raise BadInputError(
                f"--out: '{out}' is inside a checkpoint, and would be pruned with it; use another"
            )


def tokenize(flags: argparse.Namespace) -> None:
    check_out(flags.out)
    out = flags.out.resolve()
    keys = ("messages", "prompt") if flags.chat else () if flags.plain else (flags.field,)
    files = find_files(flags.inputs, keys, flags.allow_missing_shards)
    tokenizer = load_tokenizer(flags.model)
    # The folder appears only once it is whole, so that nobody trains on half of it.
    out.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}-", dir=out.parent))
    try:
        draft = scratch / "shards"
        draft.mkdir()
        write = write_conversations if flags.chat else write_documents
        source = Reader(keys, only_fields=flags.chat, only_text=flags.plain).read(files)
        counts, stop_tokens = write(flags, tokenizer, source, draft)
        if counts["tokens"] == 0:
            raise BadInputError("the input is empty")
        description = {
            "tokenizer": flags.model,
            "chat": flags.chat,
            **counts,
            "shards": len(list(draft.iterdir())),
            "start_token": tokenizer.bos_token_id,
            "stop_tokens": stop_tokens,
            "samples": sample_vocabulary(tokenizer),
        }
        if tokenizer.bos_token_id is None and (start := documents.start_tokens(tokenizer)):
            description["start_token"] = start[0]
        (draft / "tokens.json").write_text(json.dumps(description, indent=2) + "\n")
        copy_tokenizer(flags.model, tokenizer, draft / "tokenizer")
        draft.rename(out)  # which replaces nothing but an empty folder
    finally:
        shutil.rmtree(scratch)
    if counts.get("sequences") == counts.get("conversations"):
        counts.pop("sequences", None)
    figures = ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items())
    print(f"{flags.out}: {figures}")


if __name__ == "__main__":
    try:
        tokenize(parse_flags(__doc__))
    except (BadInputError, OSError) as failure:
        sys.exit(f"tokenize: {failure}")
