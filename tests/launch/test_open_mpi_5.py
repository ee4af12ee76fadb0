"""The launch scripts and the programs under Open MPI 5. test_slurm.py has its pre-emption."""

import os
import re
import shutil
import signal

import pytest
from conftest import BIN, ROOT, Job, read_metrics, run_job
from test_cluster import MPIRUN, WORLD, start

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def use_open_mpi_5(open_mpi_5, monkeypatch):
    for name, value in open_mpi_5.items():
        monkeypatch.setenv(name, value)


def test_the_doctor_passes_and_no_rank_is_bound(tmp_path):
    outcome = run_job(2, "tandem", "doctor", "--device", "cpu", "--timeout", 600, "--out", tmp_path)
    assert outcome.status == 0, outcome.out + outcome.err
    assert "Open MPI v5." in outcome.out
    assert "bound" not in outcome.out + outcome.err


@pytest.mark.parametrize(("options", "is_bound"), [((), False), (("--map-by", "slot:PE=1"), True)])
def test_ranks_are_bound_only_on_request(options, is_bound):
    outcome = start(MPIRUN, "-n", 1, *options, "nproc")
    assert outcome.status == 0, outcome.err
    assert int(outcome.out) <= 2 if is_bound else int(outcome.out) == len(os.sched_getaffinity(0))


def test_one_host_needs_no_ssh_and_one_rank_no_mpirun(tmp_path):
    for name in ("bash", "dirname"):
        (tmp_path / name).symlink_to(shutil.which(name))
    assert start(MPIRUN, "-n", 3, *WORLD, PATH=str(tmp_path)).status == 0
    assert start(*WORLD, PATH=str(tmp_path)).status == 0


@pytest.mark.parametrize(("work", "who"), [("throw", ""), ("throw-alone", "rank 1: ")])
def test_a_failure_prints_its_cause_and_no_more(work, who):
    outcome = run_job(2, "world-job", "run", work)
    assert (outcome.status, outcome.err) == (1, f"tandem error: {who}the first cause\n")


@pytest.mark.parametrize(("call", "cause"), [("Init_thread", "start"), ("Finalize", "end")])
def test_a_frozen_rank_ends_the_job(call, cause):
    outcome = run_job(2, "world-job", "run", "sum", f"MPI_{call}", "stop", deadline=90)
    assert outcome.status != 0
    assert f"for MPI to {cause}" in outcome.err


def test_a_signal_to_mpirun_saves_and_stops(tmp_path):
    flags = ("--device", "cpu", "--seq-len", 16, "--global-batch", 2, "--steps", 10**8)
    flags += ("--threads", 1, "--timeout", 600, "--data", __file__, "--val-fraction", 0)
    job = Job(2, "tandem-lm", *flags, "--out", tmp_path)
    metrics = tmp_path / "metrics.jsonl"
    job.wait_until(lambda: metrics.exists() and metrics.stat().st_size > 0)
    job.process.send_signal(signal.SIGUSR1)
    outcome = job.finish()
    assert (outcome.status, "prterun" in outcome.err) == (75, False), outcome.err
    assert (tmp_path / "checkpoints" / f"step-{len(read_metrics(tmp_path)):08}").is_dir()


@pytest.mark.parametrize("with_file", [False, True])
def test_the_link_has_two_hosts(tmp_path, with_file):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbf198.18.0.1 slots=1\r\n198.18.0.2 slots=1\r\n")
    hosts = ("--hostfile", tmp_path / "hosts") if with_file else ("-n", 2)
    program = (BIN / "world-job", "run", "sum")
    outcome = start(ROOT / "benchmarks" / "link", 1000, MPIRUN, *hosts, *program, TANDEM_LOG="info")
    if outcome.status == 77:
        pytest.skip(outcome.err)
    assert outcome.status == 0, outcome.err
    assert re.findall(r"rank \d: tandem-host-(\d)", outcome.err) == ["0", "1"]
