"""Finds the files to read: a folder's training files, and every file of a numbered series."""

import enum
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from tokenizing import BadInputError, note
from tokenizing.files import DAMAGE, SAVED_STATE, is_saved_state, unpacked, unpacked_name
from tokenizing.records import holds_records
from tokenizing.roles import VALIDATION, held_out, role_of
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
# A trainer's --out or an export has one of these.
OUTPUTS = (
    "checkpoints/lock",
    "adapter_model.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
)


class Part(enum.Enum):
    """Which files of a folder, or which split of a data set, to take."""

    TRAINING = enum.auto()
    # There may be none.
    VALIDATION = enum.auto()
    # As tandem-lm reads --data with --eval-only: the training files, or else as below.
    ANY = enum.auto()
    # As it reads --val-data: the validation files, or else the test files, or else all.
    HELD_OUT = enum.auto()


def find_files(
    inputs: list[Path], keys: Collection[str], part: Part, allow_missing_shards: bool
) -> list[Path]:
    """`keys` are those by which a file of records is known; without any, all files are text."""
    files, named = [], []
    for path in inputs:
        if not path.exists():
            raise BadInputError(f"there is no file '{path}'")
        if not path.is_dir():
            if part is not Part.VALIDATION:
                files.append(path)
                named.append(path)
            continue
        chosen, data = files_in(path, keys, part)
        if not allow_missing_shards:
            check_series([path / each for each in data], present=())
        files += [path / each for each in chosen]
    if not allow_missing_shards:  # the shell may have found them
        beside = (each for folder in {path.parent for path in named} for each in folder.glob("*"))
        check_series(named, beside, fewest=2)
    return files


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Without hidden files. Unlike rglob it follows links, and fails on what it cannot read."""
    if (real := folder.resolve()) in above:
        return
    if above and any((folder / name).exists() for name in OUTPUTS):
        return
    if is_saved_state(folder / SAVED_STATE):
        yield folder / SAVED_STATE
        return
    for path in folder.iterdir():
        if not path.name.startswith("."):
            yield from walk(path, (*above, real)) if path.is_dir() else [path]


def files_in(folder: Path, keys: Collection[str], part: Part) -> tuple[list[Path], list[Path]]:
    """Of a data set as it is downloaded, the files of that part, and those of all parts."""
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
    if not data:
        raise BadInputError(f"'{folder}' has no files to read")
    chosen = files_of(part, data)
    if not chosen and part is Part.TRAINING:
        raise BadInputError(
            f"'{folder}' has only files that are named as held out: {some(data)}. To use one all "
            "the same, name the file itself"
        )
    check_mixture(folder, chosen, records)
    if part is not Part.VALIDATION and (left := sorted(set(found) - set(chosen))):
        note(f"in '{folder}', these are left out: {some(left)}")
    return chosen, data


def files_of(part: Part, data: list[Path]) -> list[Path]:
    held = held_out(data)
    training = [path for path in data if path not in held]
    validation = sorted(path for path in held if role_of(path) in VALIDATION)
    return {
        Part.TRAINING: training,
        Part.VALIDATION: validation if training else [],
        Part.ANY: training or validation or data,
        Part.HELD_OUT: validation or sorted(held) or data,
    }[part]


def is_packed_copy(path: Path) -> bool:
    if (other := unpacked_name(path)) == path or not other.is_file():
        return False
    try:
        with path.open("rb") as file, unpacked(file) as packed, other.open("rb") as plain:
            while (piece := packed.read(1 << 20)) == plain.read(1 << 20):
                if not piece:
                    return True
    except DAMAGE:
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
        stem = unpacked_name(path)
        if path in records and stem.suffix[1:].isalpha():
            stem = stem.with_suffix("")
        if (twin := stems.setdefault(stem, path)) != path:
            raise BadInputError(
                f"in '{folder}', {twin} and {path} may hold the same data in two formats; {remedy}"
            )


def some(paths: list[Path]) -> str:
    return ", ".join(map(str, paths[:5])) + f" and {len(paths) - 5} more" * (len(paths) > 5)
