"""Whatever happens to one rank, the whole job ends, and says who and why."""

import os
import re
import shlex
import subprocess

import pytest
from conftest import BIN

# Longer than a job may take here, so that a test with it shows that no timeout was needed.
NEVER = 600
DEADLINE = 90
BOTH_BACK_ENDS = pytest.mark.parametrize("program", ["faulty-job", "faulty-job-doubles"])


def fails(outcome, *words):
    assert outcome.status != 0
    assert "updated 3" not in outcome.out
    for word in words:
        assert word in outcome.err


@BOTH_BACK_ENDS
def test_a_job_with_prefetches_pending_ends_cleanly(job, program):
    outcome = job(3, program, "none", NEVER, "bare", deadline=DEADLINE)
    assert (outcome.status, outcome.err) == (0, "")
    assert "updated 5" in outcome.out


def test_a_pause_below_the_timeout_is_no_fault(job):
    outcome = job(3, "faulty-job", "pause", 30, "run", deadline=DEADLINE)
    assert (outcome.status, outcome.err) == (0, "")


@BOTH_BACK_ENDS
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("forward", "rank 2: [forward] in unit 'layer2': the first cause"),
        ("backward", "rank 2: [backward] in or after unit 'layer2': the first cause"),
        ("loader", "rank 2: [DataLoader] sample 17: a bad sample"),
    ],
)
def test_an_exception_ends_the_job_with_rank_unit_and_cause(job, program, fault, message):
    outcome = job(3, program, fault, NEVER, "run", deadline=DEADLINE)
    fails(outcome)
    assert outcome.err.splitlines()[0] == f"tandem error: {message}"


@pytest.mark.parametrize("style", ["bare", "catch"])
def test_so_it_does_whatever_main_makes_of_it(job, style):
    outcome = job(2, "faulty-job", "backward", NEVER, style, deadline=DEADLINE)
    fails(outcome, "rank 1", "layer2", "the first cause")


def test_an_abort_sends_mpirun_no_notice_that_it_could_garble(job, tmp_path):
    mpirun = os.environ.get("TANDEM_MPIRUN", "mpirun")
    if "(Open MPI) 4." not in subprocess.check_output([mpirun, "--version"], text=True):
        pytest.skip("only Open MPI 4 garbles it")
    # launch/mpirun drops the notice from stderr whenever it arrives whole.
    unfiltered = tmp_path / "mpirun"
    unfiltered.write_text(f'#!/bin/sh\nexec {shlex.quote(mpirun)} "$@" 2>&1\n')
    unfiltered.chmod(0o755)
    environment = {"TANDEM_MPIRUN": str(unfiltered)}
    outcome = job(2, "faulty-job", "forward", NEVER, "run", environment=environment)
    assert outcome.status == 1
    assert "the first cause" in outcome.out
    assert not re.search("MPI_ABORT|ORTE_ERROR_LOG", outcome.out)


def test_a_killed_rank_ends_the_job(job):
    fails(job(3, "faulty-job", "kill", NEVER, "run", deadline=DEADLINE), "rank 2", "signal 9")


@pytest.mark.parametrize(
    ("program", "fault", "verdict", "awaited"),
    [
        # The gather that the frozen rank had queued may or may not have finished.
        ("faulty-job", "stop", "rank 2 does not answer", "layer[34]"),
        ("faulty-job", "sleep", "rank 2 has not moved on from", "layer4"),
        # The doubles always put it off.
        ("faulty-job-doubles", "stop", "rank 2 does not answer", "layer3"),
    ],
)
def test_a_stalled_rank_is_named_at_the_timeout(job, program, fault, verdict, awaited):
    outcome = job(3, program, fault, 5, "run", deadline=DEADLINE)
    fails(outcome, verdict, "waited 5 s", "a call of layer2")
    assert re.search(f"for 'the gather of {awaited}'", outcome.err)


@BOTH_BACK_ENDS
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("order", ["a call of layer1", "a call of layer2"]),
        ("order-and-size", ["a call of layer4", "a call of layer5"]),
        ("return", ["rank 2 came to 'the end of its World'"]),
        ("lone-collective", ["rank 2 came to 'all_reduce(sum)'"]),
        ("other-engine", ["a call of layer0 (engine 2)", "a call of layer0 (engine 3)"]),
        ("unfreeze", ["rank 2 came to 'freezing layer1.bias'"]),
    ],
)
def test_ranks_that_part_ways_are_told_where_before_any_update(job, program, fault, words):
    fails(job(3, program, fault, NEVER, "run", deadline=DEADLINE), *words)


# In these jobs a layer exchanges rows in the groups {0, 1} and {2, 3}.
BOTH_PASSES = pytest.mark.parametrize(
    ("part", "operation"),
    [("forward", "the pair's rows"), ("backward", "the backward of the pair's rows")],
)


@BOTH_BACK_ENDS
def test_a_job_with_all_to_alls_ends_cleanly(job, program):
    outcome = job(4, program, "pairs", NEVER, "bare", deadline=DEADLINE)
    assert (outcome.status, outcome.err) == (0, "")
    assert "updated 5" in outcome.out


@BOTH_BACK_ENDS
@pytest.mark.parametrize("part", ["forward", "backward"])
def test_a_rank_that_dies_inside_an_all_to_all_is_named(job, program, part):
    outcome = job(4, program, f"pairs-kill-{part}", NEVER, "run", deadline=DEADLINE)
    fails(outcome, "rank 3", "signal 9")


@BOTH_BACK_ENDS
@BOTH_PASSES
def test_a_rank_that_freezes_inside_an_all_to_all_is_named(job, program, part, operation):
    outcome = job(4, program, f"pairs-stop-{part}", 5, "run", deadline=DEADLINE)
    fails(outcome, "timeout: rank 3 does not answer (frozen, dead or cut off). Rank ")
    partner = rf"([Rr]ank 2's|Rank 2 waited .* its) last operations: .*; {operation}(\. If|$)"
    assert re.search(partner, outcome.err, re.MULTILINE)


@pytest.mark.full
@BOTH_BACK_ENDS
@pytest.mark.parametrize("part", ["forward", "backward"])
def test_a_group_that_freezes_inside_an_all_to_all_is_named_by_the_other(job, program, part):
    outcome = job(4, program, f"pairs-stop-both-{part}", 5, "run", deadline=DEADLINE)
    fails(outcome, "rank 2 does not answer", "rank 3 does not answer")
    assert re.search("Rank [01] waited 5 s", outcome.err)


@pytest.mark.parametrize(
    ("call", "operation"), [(5, "the pair's rows"), (6, "the backward of the pair's rows")]
)
def test_a_rank_that_never_returns_from_launching_an_all_to_all_is_named(job, call, operation):
    command = ("faulty-job-doubles", "pairs", 5, "run")
    stuck = ("env", f"TANDEM_DOUBLES_HANG=ncclGroupEnd:{call}", BIN / command[0], *command[1:])
    outcome = job(3, *command, ":", "-n", 1, *stuck, deadline=DEADLINE)
    fails(outcome, f"timeout: rank 3 is stuck in launching '{operation}'. Rank ")


def test_a_rank_whose_device_never_delivers_its_counts_is_named(job):
    outcome = job(4, "faulty-job", "pairs-device", 5, "run", deadline=DEADLINE)
    fails(outcome, "timeout: rank 3 is waiting for its own device in 'the copy of the counts'")


@BOTH_BACK_ENDS
@pytest.mark.parametrize("fault", ["pairs-skip", "pairs-skip-public", "pairs-skip-another"])
def test_a_backward_that_leaves_out_an_all_to_all_on_one_rank_is_named(job, program, fault):
    outcome = job(4, program, fault, NEVER, "run", deadline=DEADLINE)
    fails(outcome, "rank 3 came to", "every rank's loss must depend on its result")


def test_a_rank_that_leaves_before_the_world_exists_ends_the_job(job):
    outcome = job(2, "faulty-job", "no-world", 5, "run", deadline=DEADLINE)
    fails(outcome, "rank 0 waited 5 s for the other ranks to construct the World")


def test_a_stalled_data_set_ends_even_a_job_of_one_rank(job):
    outcome = job(1, "faulty-job", "loader-stall", 3, "run", deadline=DEADLINE)
    fails(outcome, "rank 0 waited 3 s for its data set to read the step at position 12")


def test_an_edit_by_one_rank_at_the_end_is_named(job):
    outcome = job(2, "faulty-job", "lone-edit", NEVER, "run", deadline=DEADLINE)
    assert outcome.status != 0
    assert "rank 0 came to 'engine.edit'" in outcome.err


@pytest.mark.parametrize(
    ("injected", "message"),
    [
        ("ncclAllGather:12", "ncclAllGather failed: unhandled system error"),
        ("ncclReduceScatter:7", "ncclReduceScatter failed"),
        ("ncclCommGetAsyncError:30", "remote process exited"),
        ("cudaEventRecord:90", "cudaEventRecord failed: an illegal memory access"),
        ("cudaHostAlloc:4", "cudaHostAlloc failed: out of memory"),
        ("ncclGetVersion:1", "version 21805 was loaded"),
    ],
)
def test_an_error_of_cuda_or_nccl_ends_the_job(job, injected, message):
    environment = {"TANDEM_DOUBLES_FAIL": injected}
    outcome = job(
        2, "faulty-job-doubles", "none", NEVER, "run", environment=environment, deadline=DEADLINE
    )
    fails(outcome, message)


def test_an_old_driver_is_named(job):
    environment = {"TANDEM_DOUBLES_FAIL": "cudaGetDeviceCount:1"}
    outcome = job(
        2, "faulty-job-doubles", "none", NEVER, "run", environment=environment, deadline=DEADLINE
    )
    fails(outcome, "the driver supports CUDA 11.4")


def test_more_ranks_than_gpus_are_refused(job):
    outcome = job(5, "faulty-job-doubles", "none", NEVER, "run", deadline=DEADLINE)
    fails(outcome, "5 ranks share a host with 4 GPUs")
