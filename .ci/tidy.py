"""Runs clang-tidy on every file of the build, but for those that have passed as they are."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIDY = ROOT / ".venv" / "bin" / "clang-tidy"
CACHE = (ROOT / ".venv").resolve().parent / "clang-tidy"


def clang_flags(command: str) -> list[str]:
    """The flags that bear on the code's meaning. GCC's precompiled header is no use to clang."""
    words = shlex.split(command)
    flags = [word for word in words if word.startswith(("-I", "-D", "-std="))]
    return flags + [f"-isystem{words[i + 1]}" for i, word in enumerate(words) if word == "-isystem"]


def own_files(source: Path, flags: list[str]) -> set[Path]:
    """The source, and all of the project's headers that it includes."""
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-I")]
    found: set[Path] = set()
    unread = [source]
    while unread:
        path = unread.pop()
        if path in found or not path.is_file():
            continue
        found.add(path)
        for name in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE):
            unread += [(folder / name).resolve() for folder in (path.parent, *folders)]
    return found


def passes(source: Path, flags: list[str], version: bytes) -> bool:
    digest = hashlib.sha256(version + " ".join(flags).replace(str(ROOT), "").encode())
    settings = [folder / ".clang-tidy" for folder in source.parents if folder.is_relative_to(ROOT)]
    for path in sorted(own_files(source, flags)) + [path for path in settings if path.exists()]:
        digest.update(path.read_bytes())
    stamp = CACHE / digest.hexdigest()
    if stamp.exists():
        return True
    command = [str(TIDY), "--quiet", str(source), "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout or done.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main() -> None:
    CACHE.mkdir(exist_ok=True)
    version = subprocess.check_output([TIDY, "--version"])
    entries = json.loads((ROOT / "build" / "compile_commands.json").read_text())
    jobs = {Path(entry["file"]).resolve(): clang_flags(entry["command"]) for entry in entries}
    # These are built only without CUDA, or only with a sanitizer.
    for name in ("collectives/src/cuda/absent.cpp", "tests/support/mpi_order.cpp"):
        jobs.setdefault(ROOT / name, jobs[ROOT / "collectives" / "src" / "world.cpp"])
    for name in ("runtime/src/device/cpu.cpp", "runtime/src/kernels/cuda/absent.cpp"):
        jobs.setdefault(ROOT / name, jobs[ROOT / "runtime" / "src" / "optim" / "sgd.cpp"])
    sources = [path for path in jobs if not path.is_relative_to(ROOT / "build")]
    if len(sys.argv) > 1:
        sources = [Path(name).resolve() for name in sys.argv[1:]]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda path: passes(path, jobs[path], version), sources))
    if not all(results):
        sys.exit(f"clang-tidy: {results.count(False)} of {len(results)} files have findings")


if __name__ == "__main__":
    main()
