"""Fetches a split of a data set from Hugging Face, through `datasets`."""

import dataclasses
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenizing import BadInputError, cache, note
from tokenizing.arrow import has_classes
from tokenizing.files import PACKED
from tokenizing.folders import Part
from tokenizing.hub import summary
from tokenizing.library import datasets_library
from tokenizing.roles import CORPUS, TRAINING, VALIDATION, role_of

NAME = re.compile(
    r"(?P<name>\w[\w.-]*/\w[\w.-]*)(/(?P<subset>[\w.+-]+))?(@(?P<revision>[^:]+))?(:(?P<split>\w.*))?"
)
FILE_SUFFIXES = (*CORPUS, *PACKED, ".parquet", ".arrow", ".bin", ".npy", ".safetensors", ".md")
# Settings of a builder that say which files to read, and not how.
NEUTRAL = {"name", "version", "data_dir", "data_files", "description", "features"}


def is_name(text: str) -> bool:
    """What looks like a misspelt path is not sent to the hub."""
    parts = NAME.fullmatch(text)
    if not parts or Path(text).exists() or text.lower().endswith(FILE_SUFFIXES):
        return False
    return bool(parts["split"]) or not Path(text.partition("/")[0]).exists()


def fetch(text: str, part: Part) -> tuple[dict[str, list[Path]], str]:
    """The files of each split, and the rows to take of them."""
    key = [text, part.name]
    try:
        splits, rows = download(text, part)
    except BadInputError:
        raise
    except Exception as error:  # the library raises all kinds
        splits, rows = cache.recall(key) or ({"": [""]}, "")
        if not all(Path(name).is_file() for names in splits.values() for name in names):
            raise BadInputError(
                f"there is no file '{text}', nor can a data set of that name be fetched from "
                f"Hugging Face as OWNER/NAME[/SUBSET][@REVISION][:SPLIT]: {summary(error)}"
            ) from error
        if splits:
            note(f"'{text}' is read as it was last fetched: {summary(error)}")
    else:
        cache.remember(key, [splits, rows])
    return {split: [*map(Path, names)] for split, names in splits.items()}, rows


def download(text: str, part: Part) -> tuple[dict[str, list[str]], str]:
    name = NAME.fullmatch(text)
    assert name
    if part is Part.VALIDATION and name["split"]:
        return {}, ""
    datasets = datasets_library()
    builder = datasets.load_dataset_builder(name["name"], name["subset"], revision=name["revision"])
    urls = {str(split): list(files) for split, files in builder.config.data_files.items()}
    rows = name["split"] or usual_split(list(urls), part)
    if not rows and part is Part.VALIDATION:
        return {}, ""
    splits = [each.partition("[")[0].strip() for each in rows.split("+")]
    if not urls.keys() >= set(splits):
        raise BadInputError(
            f"'{text}' has the splits {list(urls)}; name one, as in "
            f"{text.partition(':')[0]}:{next(iter(urls))}"
        )
    if has_plain_files(builder, [url for split in splits for url in urls[split]]):
        # Only these splits are fetched, and their values are not changed on the way into Arrow.
        fetcher = datasets.DownloadManager()
        return {split: [*map(str, fetcher.download(urls[split]))] for split in splits}, rows
    builder.download_and_prepare()
    prepared = {split: builder.as_dataset(split).cache_files for split in splits}
    return {split: [each["filename"] for each in prepared[split]] for split in splits}, rows


def usual_split(splits: list[str], part: Part) -> str:
    """Empty if there is none, or a choice among several."""
    training: list[Collection[str]] = [TRAINING, ("",)]
    held_out: list[Collection[str]] = [VALIDATION, ("test",)]
    wanted = {
        Part.TRAINING: training,
        Part.VALIDATION: held_out[:1],
        Part.ANY: training + held_out,
        Part.HELD_OUT: held_out + training,
    }[part]
    for roles in wanted:
        if found := [split for split in splits if role_of(Path(split)) in roles]:
            found = [split for split in found if split in roles] or found
            return found[0] if len(found) == 1 else ""
    return ""


def has_plain_files(builder: Any, urls: list[str]) -> bool:
    """Whether its card says nothing of how to read them, such as the names of classes."""
    config, usual = builder.config, builder.BUILDER_CONFIG_CLASS()
    settings = {each.name for each in dataclasses.fields(usual)} - NEUTRAL - {"sep"}
    return (
        builder.name in ("json", "csv", "parquet", "arrow")
        and all(getattr(config, each) == getattr(usual, each) for each in settings)
        and not (builder.info.features and has_classes(builder.info.features.to_dict()))
        and not any(url.lower().endswith((".zip", ".lz4")) for url in urls)
    )
