"""Runs the built programs under mpirun, for the end-to-end tests."""

import json
import os
import subprocess
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(os.environ.get("TANDEM_BIN", ROOT / "build" / "bin"))


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    seconds: float


def living_processes(mark):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if mark.encode() in (process / "environ").read_bytes():
                found.append(int(process.name))
        except OSError:
            continue
    return found


def run_job(ranks, program, *arguments, environment=None, deadline=300):
    """Fails the test if the job outlasts `deadline` or leaves a process behind."""
    if not (BIN / program).exists() and program.endswith("-doubles"):
        pytest.skip("built without CUDA")
    mark = f"tandem-job-{uuid.uuid4()}"
    start = time.monotonic()
    job = subprocess.Popen(
        [ROOT / "launch" / "mpirun", "-n", str(ranks), BIN / program, *map(str, arguments)],
        env=os.environ | {"TANDEM_TEST_MARK": mark} | (environment or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        out, err = job.communicate(timeout=deadline)
    except subprocess.TimeoutExpired:
        job.terminate()
        pytest.fail(f"the job hung: {job.communicate(timeout=30)}")
    seconds = time.monotonic() - start
    while living_processes(mark) and time.monotonic() < start + seconds + 5:
        time.sleep(0.1)
    assert living_processes(mark) == []
    return Outcome(job.returncode, out, err, seconds)


@pytest.fixture
def job():
    return run_job


@pytest.fixture
def train(tmp_path):
    """Runs tandem-lm, which must succeed, and returns its metrics."""

    def run(ranks, *flags):
        out = tmp_path / f"run {uuid.uuid4()}"
        outcome = run_job(ranks, "tandem-lm", "--device", "cpu", "--out", out, *flags)
        assert outcome.status == 0, outcome.err
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]

    return run
