"""The batch scripts on a real Slurm."""

import json
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest
from conftest import BIN, ROOT, read_metrics
from local_slurm import Slurm

pytestmark = pytest.mark.full
BOTH_SCRIPTS = pytest.mark.parametrize("launcher", ["srun", "mpirun"])
CONFIG = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


@pytest.fixture(scope="module")
def cluster():
    # Not pytest's folder, whose path may be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="tandem-slurm-") as folder:
        slurm = Slurm(Path(folder))
        yield slurm
        slurm.stop()


class Batch:
    """One job of two ranks, which fill a node, submitted from a checkout with an odd name."""

    def __init__(self, slurm, folder):
        self.slurm = slurm
        self.folder = folder / "a checkout é"
        shutil.copytree(ROOT / "launch", self.folder / "launch")
        (self.folder / "model.json").write_text(json.dumps(CONFIG))
        (self.folder / "text.txt").write_text("".join(f"{n * n} " for n in range(2000)))
        self.flags = ("--model", self.folder / "model.json", "--data", self.folder / "text.txt")
        self.flags += ("--seq-len", 16, "--global-batch", 4, "--threads", 1)
        self.flags += ("--schedule", "constant", "--warmup", 0, "--val-fraction", 0)
        self.out = self.folder / "my $run"
        self.id = None
        self.environment = {}

    def submit(self, launcher, *program, options=(), shape=("--ntasks=2", "--cpus-per-task=2")):
        shape = (*shape, "--output=log", *options)
        script = f"launch/slurm/{launcher}.sbatch"
        sbatch = ("env", *map("=".join, self.environment.items()), "sbatch", "--parsable")
        self.id = self.slurm.ask(*sbatch, *shape, script, *program, cwd=self.folder)

    def train(self, launcher, before=(), options=()):
        """For ever, until `resume` sets an end."""
        (self.folder / "end.toml").write_text("steps = 100_000_000")
        program = (*before, BIN / "tandem-lm", "--device", "cpu", *self.flags, "--save-every", 0)
        self.submit(launcher, *program, "--config", "end.toml", "--out", self.out, options=options)

    def log(self):
        return (self.folder / "log").read_text() if (self.folder / "log").exists() else ""

    def wait_until(self, condition):
        try:
            self.slurm.wait_until(condition)
        except AssertionError as error:
            pytest.fail(f"{self.slurm.show(self.id)}\n{self.log()[-3000:]}\n{error}")

    def wait_for_steps(self):
        metrics = self.out / "metrics.jsonl"
        self.wait_until(
            lambda: self.has_stopped() or (metrics.exists() and metrics.stat().st_size > 999)
        )
        assert not self.has_stopped(), self.log()

    def has_stopped(self):
        """Whether it has ended, or is back in the queue."""
        job = self.slurm.show(self.id)
        if job["JobState"] == "PENDING":
            return job["Restarts"] != "0" and job["Reason"] == "BeginTime"
        return job["JobState"] not in ("RUNNING", "SIGNALING", "COMPLETING")

    def wait_until_stopped(self):
        self.wait_until(self.has_stopped)
        job = self.slurm.show(self.id)
        return job["JobState"], job["Restarts"], job["ExitCode"]

    def resume(self):
        """Expects it to have saved and been requeued, and lets it run for three more steps."""
        assert self.wait_until_stopped()[:2] == ("PENDING", "1"), self.log()
        [saved] = [int(path.name[5:]) for path in self.out.glob("checkpoints/step-*")]
        assert saved == len(read_metrics(self.out))
        (self.folder / "end.toml").write_text(f"steps = {saved + 3}")
        self.slurm.ask("scontrol", "update", f"JobId={self.id}", "TimeLimit=60")
        self.wait_until(lambda: self.slurm.show(self.id)["JobState"] != "PENDING")
        assert self.wait_until_stopped() == ("COMPLETED", "1", "0:0"), self.log()
        assert f"resuming after step {saved}" in self.log()
        assert self.log().count("on 2 rank(s)") == 2
        lines = read_metrics(self.out)
        assert [line["step"] for line in lines] == list(range(1, saved + 4))
        return [line["loss"] for line in lines]


@pytest.fixture
def batch(cluster, tmp_path):
    job = Batch(cluster, tmp_path)
    yield job
    cluster.run("scancel", "--me")


@BOTH_SCRIPTS
def test_a_requeued_job_goes_on_as_if_unbroken(batch, train, launcher):
    batch.train(launcher)
    batch.wait_for_steps()
    batch.slurm.ask("scancel", "--batch", "--signal=USR1", batch.id)
    losses = batch.resume()
    assert losses == [line["loss"] for line in train(2, *batch.flags, "--steps", len(losses))]


@BOTH_SCRIPTS
def test_a_signal_during_start_up_waits_for_the_first_step(batch, launcher):
    batch.train(launcher, before=("sh", "-c", 'touch starting; sleep 3; exec "$@"', "sh"))
    batch.wait_until((batch.folder / "starting").exists)
    batch.slurm.ask("scancel", "--batch", "--signal=USR1", batch.id)
    assert len(batch.resume()) >= 4


def test_a_job_saves_before_its_time_limit(batch):
    batch.train("mpirun", options=["--time=5"])  # minutes, so the warning is due at once
    assert len(batch.resume()) >= 4


@BOTH_SCRIPTS
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_preempted_job_saves_and_later_resumes(batch, launcher, nodes):
    batch.train(launcher, options=[f"--nodes={nodes}"])
    batch.wait_for_steps()
    urgent = batch.slurm.ask("sbatch", "--parsable", "-p", "urgent", "-n", 8, "--wrap", "true")
    batch.resume()
    assert batch.slurm.show(urgent)["JobState"] == "COMPLETED"


def test_a_preempted_job_saves_and_later_resumes_under_open_mpi_5(batch, open_mpi_5):
    batch.environment = open_mpi_5
    test_a_preempted_job_saves_and_later_resumes(batch, "mpirun", nodes=2)


@BOTH_SCRIPTS
@pytest.mark.parametrize(
    ("shape", "on_second"),
    [
        ("--ntasks=4 --gpus-per-task=1 --cpus-per-task=2", ["0,1 4"] * 2),
        ("--ntasks=4 --gpus-per-task=1 --cpus-per-gpu=2", ["0,1 4"] * 2),
        ("--ntasks=4 --gpus-per-node=2 --gpu-bind=single:1 --cpus-per-task=2", ["0,1 4"] * 2),
        ("--ntasks=3 --gpus-per-task=1 --cpus-per-task=2", ["0 2"]),
    ],
)
def test_ranks_get_all_the_gpus_and_cpus_of_their_node(batch, launcher, shape, on_second):
    program = ("sh", "-c", 'echo "$(hostname): $CUDA_VISIBLE_DEVICES $SLURM_CPUS_ON_NODE"')
    # What a later Slurm would hand on to the step of mpirun's daemons.
    batch.environment = {"SRUN_CPUS_PER_TASK": "2"} if "--cpus-per-task" in shape else {}
    batch.submit(launcher, *program, shape=("--nodes=2", *shape.split()))
    assert batch.wait_until_stopped()[0] == "COMPLETED", batch.log()
    assert re.findall("node1: (.*)", batch.log()) == ["0,1 4"] * 2
    assert re.findall("node2: (.*)", batch.log()) == on_second


def test_one_task_of_an_array_is_requeued_alone(batch):
    program = 'trap "exit 75" USR1; touch started-$SLURM_ARRAY_TASK_ID; while sleep 0.1; do :; done'
    # The last task has the array's own number. The trap must replace an inherited SIG_IGN.
    program = ("env", "--default-signal=USR1", "sh", "-c", program)
    batch.submit("srun", *program, shape=("--array=0-1", "--ntasks=1"))
    batch.wait_until(lambda: len(list(batch.folder.glob("started-*"))) == 2)
    other, batch.id = f"{batch.id}_0", f"{batch.id}_1"
    batch.slurm.ask("scancel", "--batch", "--signal=USR1", batch.id)
    assert batch.wait_until_stopped()[:2] == ("PENDING", "1"), batch.log()
    assert [batch.slurm.show(other)[key] for key in ("JobState", "Restarts")] == ["RUNNING", "0"]


@BOTH_SCRIPTS
def test_a_cancelled_job_stays_cancelled(batch, launcher):
    batch.train(launcher)
    batch.wait_for_steps()
    batch.slurm.ask("scancel", batch.id)
    assert batch.wait_until_stopped()[:2] == ("CANCELLED", "0"), batch.log()


@BOTH_SCRIPTS
def test_a_failed_job_is_not_requeued(batch, launcher):
    batch.submit(launcher, BIN / "tandem-lm", "--data", "absent.txt")
    assert batch.wait_until_stopped()[:2] == ("FAILED", "0"), batch.log()
    assert "absent.txt" in batch.log()


def test_the_doctor_runs_as_a_batch_job(batch):
    batch.submit("srun", BIN / "tandem", "doctor", "--device", "cpu", options=["--nodes=2"])
    assert batch.wait_until_stopped() == ("COMPLETED", "0", "0:0"), batch.log()
    assert "rank 1: node2, cpu" in batch.log()


def test_tasks_that_mpi_cannot_see_are_refused(cluster, tmp_path):
    program = (BIN / "tandem-lm", "--steps", 1)
    assert cluster.run("srun", "--ntasks=2", "--mpi=none", *program).returncode != 0
    # Open MPI 4 refuses that itself, but not a script that names no launcher.
    script = ("--wrap", shlex.join(map(str, program)), "--output", tmp_path / "log")
    assert cluster.run("sbatch", "--wait", "--ntasks=2", *script).returncode == 1
    assert "SLURM_NTASKS is 2, but MPI sees 1 rank" in (tmp_path / "log").read_text()
