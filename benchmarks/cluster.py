"""Where a benchmark's ranks run: on this host, on those of a host file, or over benchmarks/link."""

import argparse
import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
BIN = Path(os.environ.get("TANDEM_BIN", HERE.parent / "build" / "bin"))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 1 or more")
    return int(text)


def output_file(text: str) -> Path:
    """Refuses before the work what could not be written after it."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write '{text}'; name a file in a folder of yours")
    return path


def write_figures(path: Path | None, figures: object) -> None:
    """For --json, if it was given."""
    if path:
        path.write_text(json.dumps(figures, indent=2) + "\n")


def count_gpus() -> int:
    import torch  # takes seconds, so it is imported only where it is needed

    return torch.cuda.device_count()


class RunFailed(SystemExit):
    """Ends the benchmark with its message, unless a caller catches it and goes on."""


def output_of(name: str, command: Sequence[object]) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode != 0:
        raise RunFailed(f"{name} failed:\n{done.stderr}")
    return done.stdout


def read_slots(hostfile: Path) -> list[int]:
    """The number of slots of each host."""
    slots = []
    for line in hostfile.read_text(encoding="utf-8-sig").splitlines():
        if words := line.partition("#")[0].split():
            given = [word.removeprefix("slots=") for word in words if word.startswith("slots=")]
            if not given:
                raise argparse.ArgumentTypeError(f"'{line}' has no slots; write 'HOST slots=N'")
            slots.append(positive(given[0]))
    if not slots:
        raise argparse.ArgumentTypeError("it names no host; write lines of 'HOST slots=N'")
    return slots


@dataclass(frozen=True)
class Cluster:
    device: str = "cpu"
    hostfile: Path | None = None
    link_mbit: int | None = None
    mpirun_options: str = ""

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--device", choices=["cpu", "cuda"], default="cpu")
        add("--mpirun", default="", metavar="OPTIONS", help="as in --mpirun='-x NCCL_DEBUG'")
        add = parser.add_mutually_exclusive_group().add_argument
        add("--hostfile", type=Path, help="lines of 'HOST slots=N'; hosts are filled in turn")
        add("--link", type=positive, metavar="MBIT_PER_S", help="two hosts on this machine")

    @staticmethod
    def of(parser: argparse.ArgumentParser, options: argparse.Namespace) -> "Cluster":
        cluster = Cluster(options.device, options.hostfile, options.link, options.mpirun)
        if cluster.link_mbit and cluster.device == "cuda":
            parser.error("--link is for --device cpu")
        try:
            shlex.split(cluster.mpirun_options)
        except ValueError as error:
            parser.error(f"--mpirun: {error}")
        try:
            slots = cluster.slots()
        except (OSError, ValueError, argparse.ArgumentTypeError) as error:
            parser.error(f"--hostfile: {error}")
        if slots == [0]:
            parser.error("--device cuda, but PyTorch can use no GPU")
        return cluster

    def usual_dtype(self) -> str:
        return "bf16" if self.device == "cuda" else "fp32"

    def choose_ranks(self, parser: argparse.ArgumentParser, asked: int | None) -> int:
        """By default one for each GPU or slot, or else 2. Refuses more than there is room for."""
        ranks = asked or (sum(self.slots()) if self.device == "cuda" or self.hostfile else 2)
        self.require_room(parser, ranks)
        return ranks

    def require_room(self, parser: argparse.ArgumentParser, ranks: int) -> None:
        if ranks > sum(self.slots()) and (self.hostfile or self.device == "cuda"):
            parser.error(f"--ranks has {ranks}, but there is room for {sum(self.slots())}")

    def slots(self) -> list[int]:
        """The ranks that each host has room for."""
        if self.hostfile:
            return read_slots(self.hostfile)
        if self.link_mbit:
            return [1, 1]
        return [count_gpus() if self.device == "cuda" else len(os.sched_getaffinity(0))]

    def share_of_cores(self, ranks: int) -> int:
        """Hosts are taken to be like this one."""
        on_a_machine = min(ranks, max(self.slots())) if self.hostfile else ranks
        return max(1, len(os.sched_getaffinity(0)) // on_a_machine)

    def describe(self) -> str:
        if self.link_mbit:
            return f"{self.device}, two hosts at {self.link_mbit} Mbit/s"
        return f"{self.device}, {len(self.slots())} host(s)"

    def shared_folder(self) -> tempfile.TemporaryDirectory[str]:
        """Other hosts must see it, as they see the programs."""
        return tempfile.TemporaryDirectory(dir=BIN.parent if self.hostfile else None)

    def run(self, name: str, ranks: int, program: Sequence[object]) -> str:
        """Returns what it prints, or ends the benchmark if it fails."""
        link = [HERE / "link", self.link_mbit] if self.link_mbit else []
        hosts = ["--hostfile", self.hostfile] if self.hostfile else []
        mpirun = [HERE.parent / "launch" / "mpirun", "-n", ranks, *hosts]
        return output_of(name, [*link, *mpirun, *shlex.split(self.mpirun_options), *program])
