"""Runs the built programs under mpirun, for the end-to-end tests."""

import json
import math
import os
import subprocess
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(os.environ.get("TANDEM_BIN", ROOT / "build" / "bin"))


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    seconds: float


def full(*values):
    """A case of a parametrized test that only launch/test --full runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def living_processes(mark):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if mark.encode() in (process / "environ").read_bytes():
                found.append(int(process.name))
        except OSError:
            continue
    return found


def preloaded(library):
    """LD_PRELOAD itself cannot hold a path with spaces."""
    return (f"LD_PRELOAD={library}", f"LD_LIBRARY_PATH={BIN}:{os.getenv('LD_LIBRARY_PATH', BIN)}")


class Job:
    """A job under mpirun, which has been started."""

    def __init__(self, ranks, program, *arguments, environment=None, disk_fault=None):
        if not (BIN / program).exists() and program.endswith(("-doubles", "-emulated")):
            pytest.skip("built without CUDA")
        self.mark = f"tandem-job-{uuid.uuid4()}"
        self.start = time.monotonic()
        command = [BIN / program, *map(str, arguments)]
        if disk_fault:
            preload = preloaded("disk-faults.so")
            command = ["env", *preload, f"TANDEM_DISK_FAULT={disk_fault}", *command]
        self.process = subprocess.Popen(
            [ROOT / "launch" / "mpirun", "-n", str(ranks), *command],
            env=os.environ | {"TANDEM_TEST_MARK": self.mark} | (environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def processes(self):
        return living_processes(self.mark)

    def wait_until(self, condition, deadline=120):
        while not condition() and self.process.poll() is None:
            if time.monotonic() > self.start + deadline:
                self.finish(0)
            time.sleep(0.005)

    def finish(self, deadline=300):
        """Fails the test if the job outlasts `deadline` or leaves a process behind."""
        try:
            out, err = self.process.communicate(timeout=deadline)
        except subprocess.TimeoutExpired:
            self.process.terminate()
            pytest.fail(f"the job hung: {self.process.communicate(timeout=30)}")
        seconds = time.monotonic() - self.start
        while self.processes() and time.monotonic() < self.start + seconds + 5:
            time.sleep(0.1)
        assert self.processes() == []
        return Outcome(self.process.returncode, out, err, seconds)


def run_job(ranks, program, *arguments, deadline=300, **options):
    return Job(ranks, program, *arguments, **options).finish(deadline)


def run_alone(program, *arguments, **options):
    """Runs a program without mpirun."""
    start = time.monotonic()
    done = subprocess.run(
        [program, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    return Outcome(done.returncode, done.stdout, done.stderr, time.monotonic() - start)


def read_metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def read_checkpoint(folder):
    """The manifest and whole tensors, read as the format's page says, with none of our code."""
    manifest = json.loads((folder / "manifest.json").read_text())
    parts = [load_file(folder / f"rank-{rank:05}.safetensors") for rank in range(manifest["ranks"])]
    tensors = {}
    for name, entry in manifest["tensors"].items():
        if entry.get("per_rank"):
            tensors[name] = [part[name].tolist() for part in parts]
        else:
            ranges = sorted(entry["ranges"], key=lambda each: each[1])
            tensors[name] = [x for rank, _, _ in ranges for x in parts[rank][name].tolist()]
            assert len(tensors[name]) == math.prod(entry["shape"])
    return manifest, tensors


@pytest.fixture
def job():
    return run_job


@pytest.fixture
def open_mpi_5():
    """The variables under which the programs, as they were built, run with Open MPI 5."""
    prefix = (ROOT / ".venv" / "open-mpi-5").resolve()
    if not (prefix / "bin" / "prted").exists():
        pytest.skip("there is no Open MPI 5; run launch/setup --full with a conda tool on the PATH")
    settings = {"TANDEM_MPIRUN": f"{prefix}/bin/mpirun", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    loaded = run_alone("ldd", BIN / "world-job", env=os.environ | settings).out
    if f"{prefix}/lib/libmpi.so" not in loaded:
        pytest.skip("these programs load no other MPI than that of their build")
    # It warns of a host's interfaces that it cannot pair.
    return settings | {"OMPI_MCA_btl_tcp_if_include": "lo"}


@pytest.fixture
def train(tmp_path):
    """Runs tandem-lm, which must succeed, and returns its metrics."""

    def run(ranks, *flags):
        out = tmp_path / f"run {uuid.uuid4()}"
        outcome = run_job(ranks, "tandem-lm", "--device", "cpu", "--out", out, *flags)
        assert outcome.status == 0, outcome.err
        return read_metrics(out)

    return run
