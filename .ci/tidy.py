"""usage: tidy.py [FILE...]. Runs clang-tidy on what the build compiles, or on the files' modules.

Files that are compiled as one are checked as one. What has passed as it is, is not checked again.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIDY = ROOT / ".venv" / "bin" / "clang-tidy"
CACHE = (ROOT / ".venv").resolve().parent / "clang-tidy"
INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
# Files that this build may leave out, and for each a file whose flags suit it.
UNBUILT = {
    "collectives/src/cuda/absent.cpp": "collectives/src/world.cpp",
    "runtime/src/device/cpu.cpp": "runtime/src/optim/sgd.cpp",
    "runtime/src/kernels/cuda/absent.cpp": "runtime/src/optim/sgd.cpp",
    "tests/support/mpi_order.cpp": "collectives/src/world.cpp",
}


@dataclass
class Unit:
    sources: list[Path]
    flags: list[str]


def clang_flags(command: str) -> list[str]:
    """The flags that bear on the code's meaning. GCC's precompiled header is no use to clang."""
    words = shlex.split(command)
    flags = [word for word in words if word.startswith(("-I", "-D", "-std="))]
    return flags + [f"-isystem{words[i + 1]}" for i, word in enumerate(words) if word == "-isystem"]


def find_units() -> list[Unit]:
    """Each source is in one of them, though several targets may compile it."""
    units: list[Unit] = []
    flags_of: dict[Path, list[str]] = {}

    def add(paths: list[Path], flags: list[str]) -> None:
        own = [path for path in paths if not path.is_relative_to((ROOT / "build").resolve())]
        if new := [path for path in own if path not in flags_of]:
            units.append(Unit(new, flags))
            flags_of.update(dict.fromkeys(new, flags))

    for entry in json.loads((ROOT / "build" / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        names = INCLUDE.findall(file.read_text()) if file.parent.name == "Unity" else [file]
        add([(file.parent / name).resolve() for name in names], clang_flags(entry["command"]))
    for name, alike in UNBUILT.items():
        add([ROOT / name], flags_of[ROOT / alike])
    return units


def own_files(unit: Unit) -> set[Path]:
    """The sources, and all of the project's headers that they include."""
    folders = [Path(flag[2:]) for flag in unit.flags if flag.startswith("-I")]
    found: set[Path] = set()
    unread = list(unit.sources)
    while unread:
        path = unread.pop()
        if path in found or not path.is_file():
            continue
        found.add(path)
        for name in INCLUDE.findall(path.read_text()):
            unread += [(folder / name).resolve() for folder in (path.parent, *folders)]
    return found


def findings(unit: Unit) -> str:
    """Some checks look at the main file alone, so the joined sources stand in for the first."""
    first = unit.sources[0]
    lines = [
        (f"{path}:{number}:", line)
        for path in unit.sources
        for number, line in enumerate(path.read_text().splitlines(), 1)
    ]
    folders = [f"-iquote{path}" for path in sorted({source.parent for source in unit.sources})]
    with tempfile.TemporaryDirectory() as folder:
        joined, overlay = Path(folder, "joined.cpp"), Path(folder, "overlay.json")
        joined.write_text("".join(f"{line}\n" for _, line in lines))
        file = {"type": "file", "name": str(first), "external-contents": str(joined)}
        overlay.write_text(json.dumps({"version": 0, "use-external-names": False, "roots": [file]}))
        command = [str(TIDY), "--quiet", f"--vfsoverlay={overlay}", str(first), "--"]
        done = subprocess.run(
            [*command, *unit.flags, *folders], capture_output=True, text=True, check=False
        )
    if done.returncode == 0:
        return ""
    text = done.stdout or done.stderr or f"{first}: clang-tidy ended with {done.returncode}"
    return re.sub(rf"{re.escape(str(first))}:(\d+):", lambda at: lines[int(at[1]) - 1][0], text)


def passes(unit: Unit, version: bytes) -> bool:
    digest = hashlib.sha256(version + " ".join(unit.flags).replace(str(ROOT), "").encode())
    folders = [folder for folder in unit.sources[0].parents if folder.is_relative_to(ROOT)]
    settings = [folder / ".clang-tidy" for folder in folders if (folder / ".clang-tidy").exists()]
    for path in sorted(own_files(unit)) + settings:
        digest.update(path.read_bytes())
    stamp = CACHE / digest.hexdigest()
    if stamp.exists():
        return True
    if text := findings(unit):
        print(text, flush=True)
        return False
    stamp.touch()
    return True


def main() -> None:
    CACHE.mkdir(exist_ok=True)
    version = subprocess.check_output([TIDY, "--version"])
    units = find_units()
    if wanted := {Path(name).resolve() for name in sys.argv[1:]}:
        if unknown := wanted.difference(*(unit.sources for unit in units)):
            sys.exit(f"tidy.py: the build does not compile {min(unknown)}")
        units = [unit for unit in units if wanted.intersection(unit.sources)]
    # The largest go first, so that no core idles at the end.
    units.sort(key=lambda unit: -sum(path.stat().st_size for path in unit.sources))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda unit: passes(unit, version), units))
    if not all(results):
        sys.exit(f"clang-tidy: {results.count(False)} of {len(results)} units have findings")


if __name__ == "__main__":
    main()
