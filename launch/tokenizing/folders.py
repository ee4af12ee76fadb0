"""Finds the files to read: of a folder those for training, and of a series all."""

import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from tokenizing import BadInputError
from tokenizing.records import holds_records, suffixes_of

TRAINING = {"train", "training"}
HELD_OUT = {"val", "valid", "validation", "dev", "eval", "test"}
COUNTED = re.compile(r"(.*?)(\d+)([-_]of[-_])(\d+)(.*)", re.DOTALL)
NUMBERED = re.compile(r"(.*?)(\d+)(\D*)", re.DOTALL)


def find_files(inputs: list[Path], keys: Collection[str], allow_gaps: bool) -> list[Path]:
    """`keys` are those by which a file of records is known; without any, all files are text."""
    files, named = [], []
    for path in inputs:
        if not path.exists():
            raise BadInputError(f"there is no file '{path}'")
        if not path.is_dir():
            files.append(path)
            named.append(path)
            continue
        inner = files_in(path, keys)
        if not allow_gaps:
            check_series(path, inner, fewest=1)
        files += [path / each for each in inner]
    if not allow_gaps:
        check_series(Path(), named, fewest=2)  # the shell may have found them
    return files


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Without hidden files. Unlike rglob it follows links, and fails on what it cannot read."""
    if (real := folder.resolve()) in above:
        return
    for path in folder.iterdir():
        if not path.name.startswith("."):
            yield from walk(path, (*above, real)) if path.is_dir() else [path]


def is_held_out(path: Path) -> bool:
    """The last word that says anything decides, as for tandem-lm."""
    words = re.findall("[a-z]+", str(path).lower())
    roles = [word for word in words if word in TRAINING or word in HELD_OUT]
    return bool(roles) and roles[-1] in HELD_OUT


def stem_of(path: Path) -> Path:
    return path.parent / path.name.partition(".")[0]


def files_in(folder: Path, keys: Collection[str]) -> list[Path]:
    """Of a data set as it is downloaded, the records for training, without what describes them."""
    found = sorted(path.relative_to(folder) for path in walk(folder))
    data = {path for path in found if {".jsonl", ".ndjson", ".parquet"} & suffixes_of(path)}
    stems = set(map(stem_of, data))  # the same records may be there in another format
    data |= {
        path for path in found if stem_of(path) not in stems and holds_records(folder / path, keys)
    }
    if not (keys and data):
        data = {path for path in found if path.name.lower() != "readme.md"}
    data -= {path for path in data if path.suffix == ".gz" and path.with_suffix("") in data}
    training = sorted(path for path in data if not is_held_out(path))
    if not data:
        raise BadInputError(f"'{folder}' has no files to read")
    if not training:
        raise BadInputError(
            f"'{folder}' has only files that are named as held out: {some(sorted(data))}. To use "
            "one all the same, name the file itself"
        )
    if left := sorted(set(found) - set(training)):
        print(f"tokenize: in '{folder}', these are left out: {some(left)}", file=sys.stderr)
    return training


def some(paths: list[Path]) -> str:
    return ", ".join(map(str, paths[:5])) + f" and {len(paths) - 5} more" * (len(paths) > 5)


def check_series(folder: Path, files: list[Path], fewest: int) -> None:
    """A shard that is there and was not named is left out on purpose."""
    series: dict[tuple[str, int], dict[int, tuple[str, str]]] = defaultdict(dict)
    for path in files:
        if match := COUNTED.fullmatch(str(path)):
            before, number, of, total, rest = match.groups()
            series[before, int(total)][int(number)] = (number, of + total + rest)
        elif match := NUMBERED.fullmatch(str(path)):
            before, number, rest = match.groups()
            series[before + "\0" + rest.removesuffix(".gz"), 0][int(number)] = (number, rest)
    for (key, total), shards in series.items():
        first, last = min(shards), max(shards)
        digits, rest = shards[first]
        if total:
            first = int(first > 0 and last >= total)
            last = first + total - 1
        elif (first > 1 and digits[0] != "0") or last - first >= 2 * len(shards):
            continue  # years or ids
        if len(shards) < fewest:
            continue
        for number in range(first, last + 1):
            name = f"{key.partition(chr(0))[0]}{number:0{len(digits)}}{rest}"
            if number not in shards and not (folder / name).exists():
                raise BadInputError(
                    f"'{folder / name}' is missing from its numbered series; fetch it, or pass "
                    "--allow-gaps"
                )
