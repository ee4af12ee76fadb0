"""tandem doctor on a sound machine, and with each fault that one machine can simulate."""

import os
import re
import subprocess

import pytest
from conftest import BIN, ROOT, preloaded, run_alone

MPIRUN = ROOT / "launch" / "mpirun"
PATIENT = ("--timeout", 600)  # so that a busy machine causes no warning
DOCTOR = (BIN / "tandem", "doctor", "--device", "cpu", *PATIENT)


def on_doubles(*settings):
    if not (BIN / "tandem-doubles").exists():
        pytest.skip("built without CUDA")
    return ("env", *settings, BIN / "tandem-doubles", "doctor", *PATIENT)


def with_disk_fault(fault, folder):
    (folder / "checkpoints").mkdir()
    preload = ("env", *preloaded("disk-faults.so"))
    return (*preload, f"TANDEM_DISK_FAULT={fault}", *DOCTOR, "--out", folder / "checkpoints")


def finding(outcome, verdict, check, fact):
    """Asserts that the doctor printed this line, and returns the advice under it."""
    pattern = rf"^{verdict} +{check} +.*{fact}.*\n(?: +(.*))?"
    match = re.search(pattern, outcome.out, re.MULTILINE)
    assert match, outcome.out + outcome.err
    return match[1]


def test_a_sound_machine_passes_and_is_left_as_it_was(tmp_path):
    outcome = run_alone(MPIRUN, "-n", 2, *DOCTOR, "--out", tmp_path / "a new run é" / "inside")
    assert (outcome.status, outcome.err) == (0, "")
    for check, fact in [
        ("ranks", rf"rank 1: {os.uname().nodename}, cpu, cores \d"),
        ("libraries", r"Tandem \d.*libtorch 2\.\d+\.\d+, .*MPI"),
        ("collectives", "are exact"),
        ("collectives", r"sends [\d.]+ GB/s in a gather"),
        ("training", "in fp32 match plain libtorch"),
        ("folder", "a new run é/inside' is writable"),
    ]:
        assert finding(outcome, "ok", check, fact) is None
    assert outcome.out.splitlines()[-1].startswith("0 failure(s)")
    assert list(tmp_path.iterdir()) == []


def test_one_rank_on_one_core_with_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    core = min(os.sched_getaffinity(0))
    program = ("env", "OMP_NUM_THREADS=2", "taskset", "-c", core, *DOCTOR)
    outcome = run_alone(*program, "--out", tmp_path / "file" / "run")
    assert outcome.status == 1
    assert "under mpirun" in finding(outcome, "warning", "ranks", "there is one rank")
    assert "OMP_NUM_THREADS" in finding(outcome, "warning", "ranks", r"2 threads, but 1 core")
    assert "may write" in finding(outcome, "FAILED", "folder", "not writable.*Not a directory")
    if os.cpu_count() > 1:
        assert "--bind-to none" in finding(outcome, "warning", "ranks", "bound to one core")


def test_hosts_with_other_libraries_and_folders_of_their_own(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    other = ("env", *preloaded("other-libraries.so"))
    first, second = (("-n", 1, "--wdir", tmp_path / name) for name in "ab")
    outcome = run_alone(MPIRUN, *first, *DOCTOR, ":", *second, *other, *DOCTOR)
    assert outcome.status == 1
    built = "rank 1 loaded libtorch 2.1.7, but was built for"
    assert "LD_LIBRARY_PATH" in finding(outcome, "FAILED", "libraries", built)
    assert "one build" in finding(outcome, "FAILED", "libraries", "rank 1 has Other MPI 1.0, but")
    assert "all hosts mount" in finding(outcome, "FAILED", "folder", "not shared; rank 1")
    assert list(tmp_path.glob("*/*")) == []


def test_a_full_disk_and_little_shared_memory(tmp_path):
    shrink = ("unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && "$@"', "")
    can_shrink = subprocess.run([*shrink, "true"], capture_output=True, check=False).returncode == 0
    program = with_disk_fault("1 pwrite 1 full", tmp_path)
    outcome = run_alone(*(shrink if can_shrink else ()), MPIRUN, "-n", 2, *program)
    assert outcome.status == 1
    assert "quota" in finding(outcome, "FAILED", "folder", "rank 1: .*No space left")
    assert list(tmp_path.glob("*/*")) == []
    if can_shrink:
        assert "--shm-size" in finding(outcome, "warning", "ranks", "MiB free in /dev/shm")


@pytest.mark.full
def test_a_disk_that_never_answers(tmp_path):
    program = with_disk_fault("1 fsync 1 600", tmp_path)
    outcome = run_alone(MPIRUN, "-n", 2, *(8 if word == PATIENT[1] else word for word in program))
    assert outcome.status != 0
    assert re.search("waiting for the check of the folder.*mounted on every host", outcome.err)
    # Either rank may be the first to report it.
    assert re.search(r"rank 1 (is waiting|waited 8 s) for its disk to sync '.*/rank-1", outcome.err)


@pytest.mark.full
def test_a_slow_link_between_two_hosts(tmp_path):
    outcome = run_alone(ROOT / "benchmarks" / "link", 100, MPIRUN, "-n", 2, *DOCTOR, cwd=tmp_path)
    if outcome.status == 77:
        pytest.skip(outcome.err)
    assert outcome.status == 0
    assert finding(outcome, "ok", "ranks", "rank 1: tandem-host-1") is None
    assert finding(outcome, "ok", "folder", "is shared and writable") is None
    assert "faster one" in finding(outcome, "warning", "collectives", r"sends 0\.01\d* GB/s")
    assert outcome.seconds < 60


def test_the_doubles_pass_in_both_precisions(tmp_path):
    outcome = run_alone(MPIRUN, "-n", 3, *on_doubles(), cwd=tmp_path)
    assert (outcome.status, outcome.err) == (0, "")
    assert finding(outcome, "ok", "ranks", r"rank 2: .*GPU 2 \(CUDA double\)") is None
    assert finding(outcome, "ok", "libraries", r"CUDA 1\d\.\d, NCCL 2\.\d+") is None
    assert finding(outcome, "ok", "kernels", "Tandem's kernels, compiled for sm_90") is None
    assert finding(outcome, "ok", "training", "in bf16 match") is None


def test_a_kernel_that_is_wrong_and_a_network_that_loses_data(tmp_path):
    faulty = on_doubles("TANDEM_DOUBLES_PLANT=norm_barrier", *preloaded("lossy-network.so"))
    outcome = run_alone(MPIRUN, "-n", 2, *faulty, cwd=tmp_path)
    assert (outcome.status, outcome.out.splitlines()[-1][:12]) == (1, "4 failure(s)"), outcome.out
    assert "tandem kernels" in finding(outcome, "FAILED", "kernels", "norm fails on rank 0")
    assert "another transport" in finding(outcome, "FAILED", "collectives", "gather gave rank 0")
    assert "each device alone" in finding(outcome, "FAILED", "training", "in fp32 leave the grad")
    assert "each device alone" in finding(outcome, "FAILED", "training", "in bf16 leave the grad")


@pytest.mark.parametrize(
    ("factor", "verdict_in_bf16"),
    [(1.0002, "ok"), pytest.param(1.05, "FAILED", marks=pytest.mark.full)],
)
def test_gradients_that_are_slightly_too_large(tmp_path, factor, verdict_in_bf16):
    """AdamW's updates would hardly show it."""
    faulty = on_doubles(*preloaded("lossy-network.so"), f"TANDEM_LOSSY_FACTOR={factor}")
    outcome = run_alone(MPIRUN, "-n", 2, *faulty, cwd=tmp_path)
    assert outcome.status == 1
    fact = rf"in fp32 leave the gradient of block.* by {factor - 1:.2g};"
    assert "each device alone" in finding(outcome, "FAILED", "training", fact)
    finding(outcome, verdict_in_bf16, "training", "in bf16")


@pytest.mark.full
def test_an_error_of_nccl(tmp_path):
    faulty = on_doubles("TANDEM_DOUBLES_FAIL=ncclAllGather:1")
    outcome = run_alone(MPIRUN, "-n", 2, *faulty, cwd=tmp_path)
    assert outcome.status == 1
    assert "the check of the collectives broke off: [NCCL] ncclAllGather failed" in outcome.err
    assert "NCCL_SOCKET_IFNAME" in outcome.err


@pytest.mark.full
def test_two_ranks_that_see_one_gpu(tmp_path):
    outcome = run_alone(MPIRUN, "-n", 2, *on_doubles("TANDEM_DOUBLES_GPUS=0"), cwd=tmp_path)
    assert outcome.status == 1
    assert re.search("ranks 0 and 1 have the same GPU.*one rank per GPU", outcome.err)
