"""Fetches the model and tokenizes raw data for launch/train.

Takes its flags, and writes those for tandem-lm to the standard output, each ended by a zero byte.
"""

import argparse
import contextlib
import functools
import importlib
import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tokenizing import BadInputError, cache, hub, note, resume, run
from tokenizing.files import is_saved_state
from tokenizing.flags import SHARD_TOKENS, check_used
from tokenizing.folders import Part
from tokenizing.job_flags import JobFlags
from tokenizing.raw_data import inputs_of, raw_inputs
from tokenizing.sources import Source, find_sources, holds_conversations
from tokenizing.tokenizer_files import TOKENIZER_FILES

HERE = Path(__file__).parent
# tandem-lm takes these for presets, even beside a folder of the same name.
PRESETS: tuple[str, ...] = ("tiny", "30m", "135m", "llama3-1b", "llama3-8b", "llama3-70b")
PRESETS += ("tiny-moe", "qwen3-30b-a3b", "mixtral-8x7b")
VOCABULARIES = ("tokenizer.json", "tokenizer.model*", "vocab.json", "tekken.json")


@functools.cache
def install() -> None:
    if subprocess.call([HERE.parent / "setup", "--tokenize"], stdout=2) != 0:
        sys.exit(1)
    importlib.invalidate_caches()


def is_name(model: str) -> bool:
    """A misspelt preset or config.json is not sent to the hub."""
    return "/" in model and not model.endswith(".json") and hub.is_name(model)


def own_tokenizer(model: str) -> Path | None:
    """Its folder, unless the model reads bytes."""
    if is_name(model):
        install()
    elif model in PRESETS or not Path(model).exists():
        return None
    folder = hub.tokenizer_folder(model)
    if not (folder / "config.json").is_file():
        return None
    if b'"tandem_byte_level"' in (folder / "config.json").read_bytes():
        return None
    return folder if any(any(folder.glob(each)) for each in VOCABULARIES) else None


def stored_in(path: Path) -> list[Path]:
    if not is_saved_state(path):
        return [path]
    shards = json.loads(path.read_bytes())["_data_files"]
    # The description has the names of classes.
    described = path.parent.glob("dataset_info.json")
    return [*(path.with_name(shard["filename"]) for shard in shards), *described]


class TokenCache:
    def __init__(self, flags: argparse.Namespace, model: Path) -> None:
        self.flags = flags
        self.model = model
        self.used_flags: set[str] = set()
        # For each folder, of the shards of its first part.
        self.digests: dict[str, str] = {}

    def folder_for(self, data: str, parts: dict[str, Part]) -> str:
        """Tokenizes each part that `data` has into the folder of its name."""
        if (inputs := raw_inputs(data)) is None:
            return data
        install()
        flags = self.flags
        found = {}
        for name, part in parts.items():
            chosen, within = inputs_of(part, inputs)
            if sources := find_sources(chosen, flags, flags.chat or None, within):
                found[name] = sources
        if len(found) == 1:
            found = {"": next(iter(found.values()))}
        files = [path for each in found.values() for source in each for path in source.files()]
        files = [each for path in files for each in stored_in(path)] + self.model_files()
        stamps = [*map(cache.stamp_of, files)]

        is_new = False

        def fill(folder: Path) -> None:
            nonlocal is_new
            is_new = True
            note(f"tokenizing '{data}', once")
            self.write(data, found, folder)
            if stamps != [*map(cache.stamp_of, files)]:
                raise BadInputError(f"'{data}' changed while it was read; start again")

        folder = cache.folder_for(self.key(found), fill)
        note(f"the tokens of '{data}' are in '{folder}'")
        for name in found:
            description = json.loads((folder / name / "tokens.json").read_bytes())
            self.used_flags.update(description["read_with"])
            for text in () if is_new else description["notes"]:
                note(text)
        first = folder / next(iter(found), "")
        shards = sorted([*first.glob("*.npy"), *first.glob("*.safetensors")])
        self.digests[str(folder)] = cache.name_of([*map(cache.digest_of, shards)])
        return str(folder)

    def write(self, data: str, found: dict[str, list[Source]], folder: Path) -> None:
        from tokenizing.writing import Writer

        is_chat = holds_conversations(next(iter(found.values())), self.flags)
        for name, sources in found.items():
            (folder / name).mkdir(exist_ok=True)
            figures = Writer(self.flags, self.model, is_chat, is_guessed=True).write(
                sources, folder / name
            )
            note(f"'{data}'{f' ({name})' * bool(name)}: {figures}")

    def model_files(self) -> list[Path]:
        return sorted({path for each in TOKENIZER_FILES for path in self.model.glob(each)})

    def key(self, found: dict[str, list[Source]]) -> Any:
        """No path is part of it, but suffixes are, since they say how a file is read."""

        def content(source: Source) -> Any:
            return source.rows, [
                [
                    (each.suffixes, cache.digest_of(each))
                    for path in files
                    for each in stored_in(path)
                ]
                for files in source.splits.values()
            ]

        return {
            "data": {name: [*map(content, sources)] for name, sources in found.items()},
            "tokenizer": [(path.name, cache.digest_of(path)) for path in self.model_files()],
            "flags": vars(self.flags) | {"model": None, "allow_missing_shards": None},
            "code": [cache.digest_of(path) for path in sorted(HERE.glob("*.py"))],
            "packages": [*map(importlib.metadata.version, ("transformers", "tokenizers"))],
        }


def tokenize(job: JobFlags, model: str, folder: Path) -> None:
    flags = argparse.Namespace(
        **vars(job.reading),
        model=model,
        allow_missing_shards=job.is_on("--allow-missing-shards"),
        seq_len=None,
        shard_tokens=SHARD_TOKENS,
    )
    tokens = TokenCache(flags, folder)
    words, data, held_out = list(job.words), job.values("--data"), job.values("--val-data")
    parts = {"train": Part.ANY if job.is_on("--eval-only") else Part.TRAINING}
    if not held_out:
        parts["val"] = Part.VALIDATION
    folders = [tokens.folder_for(each, parts) for each in data]
    job.replace("--data", folders)
    job.replace("--val-data", [tokens.folder_for(each, {"": Part.HELD_OUT}) for each in held_out])
    if job.words != words:
        check_used(job.reading, tokens.used_flags)
    if (outs := job.values("--out")) and outs[-1] and not job.is_on("--eval-only"):
        digests = [*zip(data, map(tokens.digests.get, folders), strict=True)]
        resume.check_and_record(Path(outs[-1]), digests, job.is_on("--allow-changes"))


def prepare(job: JobFlags) -> None:
    models = set(job.values("--model"))
    model = models.pop() if len(models) == 1 else PRESETS[0]
    folder = own_tokenizer(model)
    words = list(job.words)
    if folder and set(job.values("--token-dtype")) <= {"auto"}:
        tokenize(job, model, folder)
    if job.has_reading_flags and job.words == words:
        raise BadInputError(
            "flags such as --chat and --column say how to tokenize, which needs raw --data and a "
            "--model that has a tokenizer; check these, or drop the flags"
        )
    if is_name(model):
        hub.download(model)  # last, since a fault in the data should not wait for the weights


def main() -> None:
    job = JobFlags(sys.argv[1:], install)
    with contextlib.redirect_stdout(sys.stderr):
        if {"-h", "--help"} & set(job.words):
            print(job.help)
        else:
            prepare(job)
    sys.stdout.buffer.write(b"".join(os.fsencode(word) + b"\0" for word in job.words))


if __name__ == "__main__":
    run("train", main)
