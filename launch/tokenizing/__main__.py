"""Turns documents or conversations into token shards for tandem-lm."""

import argparse
import tempfile
from pathlib import Path

from tokenizing import BadInputError, hub, run
from tokenizing.flags import check_used, parse_flags
from tokenizing.folders import Part
from tokenizing.show import Preview
from tokenizing.sources import Source, find_sources, holds_conversations
from tokenizing.writing import Writer


def check_out(out: Path) -> None:
    real = out.resolve()
    if real.exists() and (not real.is_dir() or any(real.iterdir())):
        raise BadInputError(f"--out: '{out}' exists and is not an empty folder")
    for folder in real.parents:
        if (folder / "manifest.json").exists() and (folder / "rank-00000.safetensors").exists():
            raise BadInputError(
                f"--out: '{out}' is inside a checkpoint, and would be pruned with it; use another"
            )


def write(flags: argparse.Namespace, writer: Writer, sources: list[Source]) -> None:
    out = flags.out.resolve()
    # The folder appears only once it is whole, so that nobody trains on half of it.
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        draft = Path(scratch, "shards")
        draft.mkdir()
        figures = writer.write(sources, draft)
        check_used(flags, writer.used_flags())
        draft.rename(out)  # which replaces nothing but an empty folder
    print(f"{flags.out}: {figures}")


def main() -> None:
    flags = parse_flags(__doc__)
    if flags.out:
        check_out(flags.out)
    # --show alone tells the kind as launch/train does.
    is_chat = flags.chat if flags.out or flags.chat else None
    sources = find_sources(flags.inputs, flags, is_chat, Part.TRAINING)
    is_read_twice = is_chat is None or (flags.show and flags.out)
    if is_read_twice and not all(path.is_file() for each in sources for path in each.files()):
        raise BadInputError("a pipe is read only once; pass --chat, and either --show or --out")
    is_guessed = is_chat is None
    if is_chat is None:
        is_chat = holds_conversations(sources, flags)
    writer = Writer(flags, hub.tokenizer_folder(flags.model), is_chat, is_guessed)
    if flags.show:
        Preview(writer, flags.show).print(writer.records(sources))
    if flags.out:
        write(flags, writer, sources)


if __name__ == "__main__":
    run("tokenize", main)
