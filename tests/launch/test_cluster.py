"""What a launcher gives the ranks: hosts, GPUs, cores and signals."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest
from conftest import BIN, ROOT, run_alone
from test_launch import script

MPIRUN = ROOT / "launch" / "mpirun"
# These start a world and little else.
WORLD = (BIN / "test-collectives", "--gtest_filter=-*")
GPU_WORLD = (BIN / "world-job-doubles", "run", "sum")
LAUNCHERS = ("SLURM", "OMPI_COMM", "PMI", "WORLD_SIZE", "CUDA_VISIBLE")


def start(*command, **settings):
    own = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHERS)}
    return run_alone(*command, env=own | {"TANDEM_LOG": "debug"} | settings)


@pytest.mark.parametrize("name", ["SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"])
def test_a_process_that_mpi_takes_for_the_whole_job_is_refused(name):
    outcome = start(*WORLD, **{name: "4"})
    assert outcome.status == 1
    assert f"{name} is 4, but MPI sees 1 rank" in outcome.err
    assert "srun --mpi=pmix" in outcome.err


def test_one_rank_may_be_asked_for_in_a_larger_allocation():
    assert start(MPIRUN, "-n", 1, *WORLD, SLURM_NTASKS="4").status == 0
    assert start(*WORLD, SLURM_NTASKS="4", SLURM_STEP_NUM_TASKS="1").status == 0


def on_gpus(*shown):
    """Ranks, each of which sees the GPUs that its digits name."""
    if not GPU_WORLD[0].exists():
        pytest.skip("built without CUDA")
    ranks = [
        ("-n", 1, "env", f"TANDEM_DOUBLES_GPUS={gpus}", f"CUDA_VISIBLE_DEVICES={','.join(gpus)}")
        for gpus in shown
    ]
    return start(MPIRUN, *[word for rank in ranks for word in (":", *rank, *GPU_WORLD)][1:])


@pytest.mark.parametrize(
    ("shown", "chosen"), [("45 45", "01"), ("4 5", "00"), ("01 23 01 23", "0011")]
)
def test_ranks_take_a_gpu_each_whether_they_see_all_some_or_one(shown, chosen):
    outcome = on_gpus(*shown.split())
    assert outcome.status == 0, outcome.err
    mapping = re.findall(r"rank \d: .*, GPU (\d) .*DEVICES=([\d,]+), cores", outcome.err)
    assert mapping == list(zip(chosen, map(",".join, shown.split()), strict=True))


def test_an_error_of_nccl_names_slurms_binding_if_a_rank_sees_one_gpu():
    if not GPU_WORLD[0].exists():
        pytest.skip("built without CUDA")
    command = (MPIRUN, "-n", 1, *GPU_WORLD)
    for gpus in ("0", "01"):
        failing = {"TANDEM_DOUBLES_FAIL": "ncclCommGetAsyncError:1", "TANDEM_DOUBLES_GPUS": gpus}
        outcome = start(*command, SLURM_STEP_ID="0", **failing)
        assert (outcome.status, "--gpus-per-node" in outcome.err) == (1, gpus == "0")


def test_two_ranks_on_one_gpu_are_refused():
    outcome = on_gpus("45", "54")
    assert outcome.status == 1
    assert f"ranks 0 and 1 have the same GPU of {os.uname().nodename}" in outcome.err


def test_a_programs_own_flags_do_not_bind_it():
    outcome = start(MPIRUN, "-n", 1, "sh", "-c", "nproc", "--bind-to", "core", OMP_NUM_THREADS="")
    assert int(outcome.out) == len(os.sched_getaffinity(0))


def test_a_rank_that_is_bound_to_one_core_is_warned():
    cores = os.sched_getaffinity(0)
    if len(cores) < 2 or len(cores) < os.cpu_count():
        pytest.skip("needs a whole machine of several cores")
    bound = start(MPIRUN, "-n", 1, "taskset", "-c", min(cores), *WORLD)
    assert bound.status == 0
    assert f"cpu, cores {min(cores)}, 1 thread(s)" in bound.err
    assert re.search("warning: .*rank 0 is bound to one core.*--bind-to none", bound.err)
    assert "bound to" not in start(MPIRUN, "-n", 1, *WORLD).err


@pytest.mark.parametrize(
    "content",
    [
        b"localhost slots=3",
        b"\xef\xbb\xbflocalhost slots=3\r\n\r\n",
        "# café\rlocalhost\tslots=3 # all\r".encode(),
    ],
)
def test_a_host_file_is_read_as_people_save_it(tmp_path, content):
    hosts = tmp_path / "my hosts, é.txt"
    hosts.write_bytes(content)
    outcome = start(MPIRUN, "--hostfile", hosts, "echo", "--hostfile", "its own")
    assert (outcome.status, outcome.out) == (0, "--hostfile its own\n" * 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("localhost slots=3".encode("utf-16"), "line 1 of"),
        ("\nlocalhost\N{NO-BREAK SPACE}slots=3".encode(), "line 2 of"),
        (b"# none\n", "names no host"),
        (None, "cannot be read"),
    ],
)
def test_a_host_file_that_cannot_be_used_is_refused_with_the_cause(tmp_path, content, message):
    if content:
        (tmp_path / "hosts").write_bytes(content)
    outcome = start(MPIRUN, "--hostfile", tmp_path / "hosts", "true")
    assert outcome.status == 2
    assert message in outcome.err


@pytest.mark.full
def test_a_host_file_spans_two_hosts_with_the_settings_for_nccl(tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_bytes(b"\xef\xbb\xbf198.18.0.1 slots=1\r\n198.18.0.2 slots=2\r\n")
    # Like ssh, this agent passes no such variable on.
    script(tmp_path / "agent", 'unset NCCL_DEBUG; exec link-agent "$@"')
    link = (ROOT / "benchmarks" / "link", 1000, "env", "-u", "OMPI_MCA_orte_default_dash_host")
    mpirun = (f"OMPI_MCA_plm_rsh_agent={tmp_path / 'agent'}", MPIRUN, "--hostfile", hosts)
    program = ("sh", "-c", 'echo "$NCCL_DEBUG"; exec "$@"', "sh", *WORLD)
    outcome = start(*link, *mpirun, *program, NCCL_DEBUG="a $value", TANDEM_LOG="info")
    if outcome.status == 77:
        pytest.skip(outcome.err)
    assert outcome.status == 0, outcome.err
    assert outcome.out.count("a $value\n") == 3
    assert re.findall(r"rank \d: tandem-host-(\d)", outcome.err) == ["0", "1", "1"]


def test_srun_is_told_of_the_cpus_and_a_task_of_an_array_is_requeued_alone(tmp_path):
    script(tmp_path / "srun", 'echo "$3 $SLURM_GPUS_PER_NODE $SLURM_TRES_PER_TASK"; exit 75')
    script(tmp_path / "squeue", '[ "$3" = 7_3 ] && echo RUNNING')
    script(tmp_path / "scontrol", 'echo "$*"')
    slurm = {"JOB_ID": "7", "ARRAY_JOB_ID": "7", "ARRAY_TASK_ID": "3", "JOB_NODELIST": "here"}
    slurm |= {"CPUS_PER_TASK": "6", "TRES_PER_TASK": "cpu=6,gres/gpu:h100=1"}
    slurm |= {"TASKS_PER_NODE": "8(x2)", "SUBMIT_DIR": str(ROOT)}
    settings = {f"SLURM_{name}": value for name, value in slurm.items()}
    path = f"{tmp_path}:{os.environ['PATH']}"
    outcome = start("bash", ROOT / "launch/slurm/srun.sbatch", "true", PATH=path, **settings)
    assert (outcome.status, outcome.out) == (75, "--cpus-per-task=6 8 \nrequeue 7_3\n")


# A launcher that starts the program at once.
DIRECT = ("env", "--default-signal=USR1")
# It takes a moment to start, and then stops on request with the status that it is given.
TRAINER = """
import os, pathlib, signal, sys, time
pathlib.Path("starting").touch()
time.sleep(0.3)
signal.signal(signal.SIGUSR1, lambda *_: os._exit(int(sys.argv[1])))
time.sleep(60)
"""


@pytest.mark.parametrize(
    ("launcher", "status", "state", "preempted", "requeued"),
    [
        ((MPIRUN, "-n", "1"), 75, "RUNNING", "N/A", True),
        (DIRECT, 75, "COMPLETING", "N/A", False),
        (DIRECT, 1, "RUNNING", "N/A", False),
        (DIRECT, 1, "RUNNING", "2030-01-01T00:00:00", True),
        (DIRECT, 0, "RUNNING", "2030-01-01T00:00:00", False),
    ],
)
def test_a_batch_job_holds_an_early_signal_and_requeues_what_was_cut_short(
    tmp_path, launcher, status, state, preempted, requeued
):
    script(tmp_path / "squeue", f'[ "$5" = State ] && echo "{state}  " || echo {preempted}')
    script(tmp_path / "scontrol", 'echo "scontrol $*"')
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "here"}
    job = subprocess.Popen(
        [ROOT / "launch/slurm/job", *launcher, "--", sys.executable, "-c", TRAINER, str(status)],
        cwd=tmp_path,
        env=os.environ | slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        text=True,
    )
    while not (tmp_path / "starting").exists() and job.poll() is None:
        time.sleep(0.01)
    job.send_signal(signal.SIGUSR1)
    assert job.communicate(timeout=60)[0] == "scontrol requeue 7\n" * requeued
    assert job.returncode == status
