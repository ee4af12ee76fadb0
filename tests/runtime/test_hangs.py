"""Nothing that is stuck holds a job for ever, and a disk that is only slow ends none."""

import os
import shutil
import subprocess

import pytest
from conftest import BIN, Job, preloaded, run_job

DEADLINE = 90
TRAINER = ("tandem-lm", "--device", "cpu", "--steps", 2, "--seq-len", 16, "--global-batch", 2)
TRAINER += ("--val-fraction", 0, "--threads", 1, "--timeout", 3, "--data", __file__)
STARTING = "waited 10 s for MPI to start"
ENDING = "rank 0 waited 10 s for MPI to end"

# Ranks, the program with its arguments, the call of the doubles that hangs, and the cause.
STUCK = [
    (2, "world-job run sum MPI_Init_thread stop", "", STARTING),
    (2, "world-job bare sum MPI_Init_thread stop", "", STARTING),
    (1, "world-job run sum MPI_Init_thread hang", "", STARTING),
    (2, "world-job run sum MPI_Comm_dup stop", "", "for the other ranks to call tandem::run"),
    (2, "world-job bare sum MPI_Comm_dup stop", "", "rank 0 waited 10 s for the World to start"),
    (2, "world-job run sum MPI_Finalize stop", "", ENDING),
    (2, "world-job bare sum MPI_Finalize stop", "", ENDING),
    (2, "world-job run throw MPI_Barrier stop", "", "the first cause"),
    (1, "world-job run hang MPI_Iprobe hang", "", "rank 0 waited 10 s for MPI to answer"),
    (1, "world-job run late-disk", "", "rank 0 is waiting for its disk to rename 'draft'"),
    (2, "world-job run full-stdout", "", "rank 1 has not moved on"),
    (2, "world-job run full-stderr", "", ""),
    (1, "world-job run full-stderr", "", ""),
    (1, "world-job-doubles run sum", "cudaGetDeviceCount:1", "for the World to start"),
    (2, "world-job-doubles run sum", "cudaEventRecord:2", "waited 3 s for 'the sum'"),
    (1, "world-job-doubles run sum MPI_Abort hang", "cudaEventRecord:2", "for 'the sum'"),
    (1, "world-job-doubles run hang", "ncclCommGetAsyncError:3", "for its device to answer"),
]
LINGERING = (2, "world-job run linger", "", "")


@pytest.fixture(scope="module")
def stuck_jobs():
    """All at once, since they spend their time waiting."""
    jobs = {
        (ranks, command, call): Job(
            ranks, *command.split(), environment={"TANDEM_DOUBLES_HANG": call}
        )
        for ranks, command, call, _ in [*STUCK, LINGERING]
        if (BIN / command.split()[0]).exists()
    }
    yield jobs
    for job in jobs.values():
        job.process.terminate()
        job.process.wait()


@pytest.mark.parametrize(("ranks", "command", "call", "cause"), STUCK)
def test_a_job_ends_wherever_a_rank_is_stuck(stuck_jobs, ranks, command, call, cause):
    if (ranks, command, call) not in stuck_jobs:
        pytest.skip("built without CUDA")
    outcome = stuck_jobs[ranks, command, call].finish(DEADLINE)
    assert outcome.status == 1
    assert cause in outcome.err


def test_one_rank_may_work_past_the_timeout_after_its_world(stuck_jobs):
    outcome = stuck_jobs[LINGERING[:3]].finish(DEADLINE)
    assert outcome.status == 0, outcome.err


def test_a_trainers_timeout_holds_while_mpi_starts(tmp_path):
    (tmp_path / "flags.toml").write_text("timeout = 11")
    frozen = (":", "-n", 1, "sleep", 3600)
    outcome = run_job(1, "tandem-lm", "--config", tmp_path / "flags.toml", *frozen, deadline=60)
    assert outcome.status == 1
    assert "waited 11 s for MPI to start" in outcome.err


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "checkpoints"
    assert run_job(1, "checkpoint-job", folder, 5).status == 0
    return folder


@pytest.mark.parametrize(
    ("ranks", "call", "action"),
    [
        (1, "pread 2", "read"),  # the first reads the lock file
        (1, "fsync 3", "sync"),
        (1, "rename 1", "rename"),
        (2, "pwrite 1", "write"),
    ],
)
def test_a_call_of_the_disk_that_never_returns_ends_the_job(tmp_path, saved, ranks, call, action):
    folder = shutil.copytree(saved, tmp_path / "checkpoints")
    options = {
        "disk_fault": f"{ranks - 1} {call} 3600",
        "environment": {"TANDEM_TEST_TIMEOUT": "3"},
    }
    outcome = run_job(ranks, "checkpoint-job", folder, 10, deadline=DEADLINE, **options)
    assert outcome.status == 1
    assert f"its disk to {action} '{folder}/" in outcome.err
    assert (folder / "step-00000005").is_dir()


def test_so_does_a_write_of_the_metrics(tmp_path):
    os.mkfifo(tmp_path / "metrics.jsonl")  # opening it waits for a reader
    outcome = run_job(1, *TRAINER, "--out", tmp_path, deadline=DEADLINE)
    assert outcome.status == 1
    assert f"waited 3 s for its disk to write '{tmp_path}/metrics.jsonl'" in outcome.err


def test_and_a_trainers_output_that_nobody_reads():
    reading, writing = os.pipe2(os.O_NONBLOCK)
    os.write(writing, bytes(1 << 20))
    os.set_blocking(writing, True)
    command = [BIN / TRAINER[0], *map(str, TRAINER[1:])]
    outcome = subprocess.run(
        command, stdout=writing, stderr=subprocess.PIPE, text=True, timeout=DEADLINE, check=False
    )
    os.close(reading)
    os.close(writing)
    assert outcome.returncode == 1
    assert "to write '/dev/stdout'" in outcome.stderr


def test_a_file_may_need_longer_than_the_timeout_to_reach_the_disk(tmp_path):
    rate = 2_000_000
    slow = dict(setting.split("=", 1) for setting in preloaded("disk-faults.so"))
    slow["TANDEM_DISK_RATE"] = str(rate)
    outcome = run_job(1, *TRAINER, "--out", tmp_path, environment=slow, deadline=DEADLINE)
    assert outcome.status == 0, outcome.err
    [part] = tmp_path.glob("checkpoints/step-00000002/rank-*")
    assert part.stat().st_size / rate > 4


# Its second update waits until the first checkpoint has been written from the offloaded state.
OFFLOADED = (*TRAINER, "--offload", "optimizer", "--save-every", 1)


def test_an_offloaded_update_may_wait_longer_than_the_timeout_for_one_ranks_disk(tmp_path):
    rate = 1_000_000
    command = (*OFFLOADED, "--out", tmp_path)
    slow = ("env", *preloaded("disk-faults.so"), f"TANDEM_DISK_RATE={rate}", BIN / command[0])
    outcome = run_job(1, *command, ":", "-n", 1, *slow, *command[1:], deadline=DEADLINE)
    assert outcome.status == 0, outcome.err
    part = tmp_path / "checkpoints" / "step-00000001" / "rank-00001.safetensors"
    assert part.stat().st_size / rate > 4
    assert outcome.seconds > 2 * 4


def test_but_not_for_a_disk_that_is_stuck(tmp_path):
    stuck = "1 pwrite 1 3600"
    outcome = run_job(2, *OFFLOADED, "--out", tmp_path, disk_fault=stuck, deadline=DEADLINE)
    assert outcome.status == 1
    assert f"its disk to write '{tmp_path}/checkpoints/" in outcome.err
