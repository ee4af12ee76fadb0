"""Tells held-out files by their names, by the rules of the trainers' data sets."""

import re
from pathlib import Path

from tokenizing.files import suffixes_of

TRAINING = {"train", "training"}
ROLE = re.compile(r"(?<![a-z])(train|training|val|valid|validation|dev|eval|test)(?![a-z])", re.I)
VALIDATION = ("validation", "val", "valid", "dev", "eval")
FILLERS = {"set", "split", "data", "dataset", "shards", "tokens"}
CORPUS = {".txt", ".text", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".raw", ".tokens"}


def is_corpus(path: Path) -> bool:
    """The names of other text, such as source code, give it no role and no place in a series."""
    return bool(suffixes_of(path) & {*CORPUS, ".parquet", ".arrow"})


def is_held_out_split(folder: str) -> bool:
    """As "val", "wiki-test" and "val_set" are, and "test_run" and "train_test" are not."""
    words = [word for word in re.findall("[a-z]+", folder.lower()) if word not in FILLERS]
    return bool(words and ROLE.fullmatch(words[-1]) and TRAINING.isdisjoint(words))


def role_of(path: Path) -> str:
    """The last word that names a role decides, but a held-out split has no training files."""
    words = [str(word).lower() for word in ROLE.findall(str(path))]
    if any(map(is_held_out_split, path.parent.parts)):
        words = [word for word in words if word not in TRAINING]
    return words[-1] if words else ""


def held_out(files: list[Path]) -> set[Path]:
    named = {path for path in files if role_of(path) not in {"", *TRAINING}}
    if len(named) == len(files):
        return named
    # Unless another is named for training, "The Turing test.txt" is a title.
    has_training = any(role_of(path) in TRAINING and is_corpus(path) for path in files)
    return {path for path in named if is_corpus(path) and (has_training or " " not in str(path))}
