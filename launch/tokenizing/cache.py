"""The cache of launch/train: folders of tokens that are named by all that decides their content."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizing import note

# Smaller files are hashed in each run.
LARGE = 1 << 26
# A checkpoint records the times of its data files, so a folder that is made again gets the same.
SHARD_TIME = 1_700_000_000
CONTENTS = ".contents.json"


def root() -> Path:
    """Beside the environment of launch/setup, which all hosts of a job see."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tandem"
    return Path(os.environ.get("TANDEM_CACHE") or usual).absolute() / "tokens"


def name_of(key: Any) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


def recall(key: Any) -> Any:
    try:
        return json.loads((root() / "known" / name_of(key)).read_bytes())
    except (OSError, ValueError):
        return None


def remember(key: Any, value: Any) -> None:
    folder = root() / "known"
    with contextlib.suppress(OSError):  # it is only worked out again
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            json.dump(value, file)
        Path(file.name).replace(folder / name_of(key))


def stamp_of(path: Path) -> list[Any]:
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def digest_of(path: Path) -> str:
    stamp, is_large = stamp_of(path), path.stat().st_size >= LARGE
    if is_large and (known := recall(stamp)):
        return str(known)
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    if is_large:
        remember(stamp, digest.hexdigest())
    return digest.hexdigest()


def sizes_in(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != CONTENTS)
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}


def is_whole(folder: Path) -> bool:
    """Scratch disks are purged file by file."""
    try:
        return bool(json.loads((folder / CONTENTS).read_bytes()) == sizes_in(folder))
    except (OSError, ValueError):
        return False


def folder_for(key: Any, fill: Callable[[Path], None]) -> Path:
    """Calls `fill` on an empty folder, unless this or another job has done so for `key`."""
    folder = root() / name_of(key)
    if is_whole(folder):
        return folder
    root().mkdir(parents=True, exist_ok=True)
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note("waiting for another job, which tokenizes the same data")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_whole(folder):
            make(folder, fill)
    return folder


def make(folder: Path, fill: Callable[[Path], None]) -> None:
    for left in folder.parent.glob(f".{folder.name}-*"):  # by a job that was killed
        shutil.rmtree(left)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        fill(draft)
        for name in (sizes := sizes_in(draft)):
            os.utime(draft / name, ((draft / name).stat().st_atime, SHARD_TIME))
            with (draft / name).open("rb") as file:
                os.fsync(file.fileno())
        (draft / CONTENTS).write_text(json.dumps(sizes))
        if folder.exists():
            folder.rename(Path(scratch, "damaged"))
        draft.rename(folder)
