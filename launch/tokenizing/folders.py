"""Finds the files to read: a folder's training files, and every file of a numbered series."""

import gzip
import re
import sys
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from tokenizing import BadInputError
from tokenizing.records import holds_records
from tokenizing.roles import held_out
from tokenizing.series import check_series

# Never data, whatever keys they mention.
DESCRIPTION = re.compile(r"readme\.md|dataset_infos?\.json|.*\.(md5|sha\d+|crc)", re.I)
# No data where they lie beside records or held-out files, unless they hold records themselves.
ACCESSORY = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|(check|md5|sha\d+)sums?)"
    r"(\.(md|txt|rst|cff))?|(dataset_dict|state|stats|metadata|config|croissant)\.(json|ya?ml)"
    r"|_success|_(common_)?metadata|.*\.(png|jpe?g|gif|svg)",
    re.I,
)


def find_files(inputs: list[Path], keys: Collection[str], allow_missing_shards: bool) -> list[Path]:
    """`keys` are those by which a file of records is known; without any, all files are text."""
    files, named = [], []
    for path in inputs:
        if not path.exists():
            raise BadInputError(f"there is no file '{path}'")
        if not path.is_dir():
            files.append(path)
            named.append(path)
            continue
        training, held = files_in(path, keys)
        if not allow_missing_shards:
            check_series([path / each for each in sorted([*training, *held])], present=())
        files += [path / each for each in training]
    if not allow_missing_shards:  # the shell may have found them
        beside = (each for folder in {path.parent for path in named} for each in folder.glob("*"))
        check_series(named, beside, fewest=2)
    return files


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Without hidden files. Unlike rglob it follows links, and fails on what it cannot read."""
    if (real := folder.resolve()) in above:
        return
    for path in folder.iterdir():
        if not path.name.startswith("."):
            yield from walk(path, (*above, real)) if path.is_dir() else [path]


def files_in(folder: Path, keys: Collection[str]) -> tuple[list[Path], set[Path]]:
    """Of a data set as it is downloaded, the files for training, and those that are held out."""
    found = sorted(path.relative_to(folder) for path in walk(folder))
    data = [
        path
        for path in found
        if not DESCRIPTION.fullmatch(path.name) and not is_packed_copy(folder / path)
    ]
    records = {path for path in data if keys and holds_records(folder / path, keys)}
    core = [path for path in data if path in records or not ACCESSORY.fullmatch(path.name)]
    if records and len(scripts := [path for path in core if path.suffix == ".py"]) == 1:
        core.remove(scripts[0])  # it loads the data set
    if records or (core and len(held_out(core)) == len(core)):
        data = core
    held = held_out(data)
    training = [path for path in data if path not in held]
    if not data:
        raise BadInputError(f"'{folder}' has no files to read")
    if not training:
        raise BadInputError(
            f"'{folder}' has only files that are named as held out: {some(data)}. To use one all "
            "the same, name the file itself"
        )
    check_mixture(folder, training, records)
    if left := sorted(set(found) - set(training)):
        print(f"tokenize: in '{folder}', these are left out: {some(left)}", file=sys.stderr)
    return training, held


def is_packed_copy(path: Path) -> bool:
    if path.suffix != ".gz" or not path.with_suffix("").is_file():
        return False
    try:
        with gzip.open(path) as packed, path.with_suffix("").open("rb") as plain:
            while (piece := packed.read(1 << 20)) == plain.read(1 << 20):
                if not piece:
                    return True
    except (EOFError, gzip.BadGzipFile, zlib.error):
        pass  # and reading it says what is wrong
    return False


def check_mixture(folder: Path, files: list[Path], records: set[Path]) -> None:
    """Refuses files of which some may be an index or a copy of the others."""
    remedy = "name the files to read in place of the folder"
    others = [path for path in files if path not in records]
    if records and others:
        raise BadInputError(
            f"'{folder}' has both files of records ({some(sorted(records))}) and "
            f"others ({some(others)}); {remedy}, or pass --plain to read each as one document"
        )
    stems: dict[Path, Path] = {}
    for path in files:
        stem = path.with_suffix("") if path.suffix == ".gz" else path
        if path in records and stem.suffix[1:].isalpha():
            stem = stem.with_suffix("")
        if (twin := stems.setdefault(stem, path)) != path:
            raise BadInputError(
                f"in '{folder}', {twin} and {path} may hold the same data in two formats; {remedy}"
            )


def some(paths: list[Path]) -> str:
    return ", ".join(map(str, paths[:5])) + f" and {len(paths) - 5} more" * (len(paths) > 5)
