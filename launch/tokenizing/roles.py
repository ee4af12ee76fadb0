"""Tells held-out files by their names, by the rules of data/tokens/token_names.cpp."""

import re
from pathlib import Path

from tokenizing.records import suffixes_of

TRAINING = {"train", "training"}
ROLE = re.compile(r"(?<![a-z])(train|training|val|valid|validation|dev|eval|test)(?![a-z])", re.I)
CORPUS = {".txt", ".text", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".raw", ".tokens"}


def is_corpus(path: Path) -> bool:
    """The names of other text, such as source code, give it no role and no place in a series."""
    return bool(suffixes_of(path) & {*CORPUS, ".parquet"})


def role_of(path: Path) -> str:
    """The last word that says anything decides."""
    return str(["", *ROLE.findall(str(path))][-1]).lower()


def held_out(files: list[Path]) -> set[Path]:
    named = {path for path in files if role_of(path) not in {"", *TRAINING}}
    if len(named) == len(files):
        return named
    # Unless another is named for training, "The Turing test.txt" is a title.
    has_training = any(role_of(path) in TRAINING and is_corpus(path) for path in files)
    return {path for path in named if is_corpus(path) and (has_training or " " not in str(path))}
