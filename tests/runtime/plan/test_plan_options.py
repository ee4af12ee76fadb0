"""`tandem plan` with FP8, offloading, a bf16 state and units of the embedding and head."""

import json
import re

import pytest
from conftest import BIN, ROOT, run_alone

GIB = 1 << 30
PARAMETERS_8B = 8_030_261_248
ONE_H100 = "--model llama3-8b --ranks 1 --gpu h100 --seq-len 4096 --micro-batch 1"
A100S = "--ranks 256 --gpu a100 --seq-len 2048 --micro-batch 1 --recompute 20"
YAFSDP_70B = f"--model llama3-70b {A100S} --reduce-dtype bf16 --plain-layers"


def text_of(flags, *more):
    outcome = run_alone(BIN / "tandem", "plan", *flags.split(), *more)
    assert (outcome.status, outcome.err) == (0, "")
    return outcome.out


def plan(flags, *more):
    return json.loads(text_of(flags, "--json", *more))


def test_llama_3_8b_fits_one_h100_with_offloading():
    assert not plan(ONE_H100)["fits"]
    predicted = plan(f"{ONE_H100} --offload optimizer")
    assert (predicted["fits"], predicted["remedies"]) == (True, [])
    memory = predicted["memory"]["adamw"]
    assert [memory[name] for name in ("weights", "gradients", "optimizer_state", "host_bytes")] == [
        width * PARAMETERS_8B for width in (2, 4, 0, 12)
    ]
    # Both directions run at once, and the update's kernels hide a little of them.
    assert 0.9 < predicted["offload_seconds"] / (12 * PARAMETERS_8B / 55e9) < 1
    assert "89.75 GiB of host memory for each rank" in text_of(f"{ONE_H100} --offload optimizer")


def test_llama_3_8b_fits_one_h100_with_a_bf16_state():
    job = f"{ONE_H100} --state-dtype bf16"
    predicted = plan(job, "--recompute", plan(job)["fewest_recomputed"])
    assert (predicted["fits"], predicted["host_bytes"]) == (True, 0)
    memory = predicted["memory"]["adamw"]
    assert memory["weights"] + memory["gradients"] + memory["optimizer_state"] == 8 * PARAMETERS_8B


def test_llama_3_70b_fits_where_it_does_for_yafsdp():
    predicted = plan(YAFSDP_70B)
    assert (predicted["fits"], predicted["embedding_units"]) == (True, True)
    assert not plan(f"{YAFSDP_70B} --shard-embeddings off")["fits"]
    assert "in 80 layers, 20 recomputed" in text_of(YAFSDP_70B)


def test_embedding_and_head_are_units_only_where_that_saves_memory():
    job = "--model llama3-8b --ranks 16 --gpu h100 --seq-len 4096 --micro-batch 1"
    auto, off = plan(job), plan(f"{job} --shard-embeddings off")
    assert off["peak_bytes"] - auto["peak_bytes"] > 2 * GIB
    assert (auto["embedding_units"], off["embedding_units"]) == (True, False)
    assert not plan(f"{job} --weight-buffers 8")["embedding_units"]
    assert not plan(f"{job} --model llama3-1b")["embedding_units"]


def test_a_job_that_does_not_fit_is_told_the_fastest_flags_with_which_it_does():
    remedies = plan(ONE_H100)["remedies"]
    for remedy in remedies:
        changed = plan(f"{ONE_H100} {remedy['flags']}")
        assert changed["fits"]
        for key in ("total_bytes", "host_bytes", "step_seconds"):
            assert remedy[key] == changed[key]
    lines = re.findall(r"^  (--.*)  \((.*)\)$", text_of(ONE_H100), re.MULTILINE)
    assert [flags for flags, _ in lines] == [remedy["flags"] for remedy in remedies]
    notes = dict(lines)
    assert lines[0][0].startswith("--state-dtype bf16")
    assert "changes the arithmetic" in lines[0][1]
    assert "89.75 GiB of host memory" in notes["--offload optimizer"]
    assert "arithmetic" not in notes["--offload optimizer"]


def test_a_node_holds_what_all_its_ranks_offload():
    job = "--model llama3-8b --gpu a100 --micro-batch 1 --offload optimizer"
    two, sixteen = plan(job, "--ranks", 2), plan(job, "--ranks", 16)
    assert two["host_bytes_by_node"] == 2 * two["host_bytes"] == 12 * PARAMETERS_8B
    assert sixteen["host_bytes_by_node"] == 8 * sixteen["host_bytes"]
    slower = plan(job, "--ranks", 2, "--host-bandwidth", two["cluster"]["host_bandwidth"] / 2)
    copy_seconds = two["host_bytes"] / two["cluster"]["host_bandwidth"]
    assert slower["step_seconds"] - two["step_seconds"] == pytest.approx(copy_seconds, rel=0.02)


def test_fp8_is_faster_and_gathers_less_but_counts_the_same_flops():
    job = "--ranks 8 --gpu h200 --seq-len 4096 --micro-batch 2"
    model = ("--model", ROOT / "benchmarks" / "quarter-8b.json")
    bf16, fp8 = plan(job, *model), plan(f"{job} --dtype fp8", *model)
    assert fp8["fp8_layers"] == {"in_fp8": 8 * 7, "too_small": 0, "misshapen": 0}
    assert fp8["step_seconds"] < 0.85 * bf16["step_seconds"]
    assert fp8["sent_bytes"]["gathers"] < 0.6 * bf16["sent_bytes"]["gathers"]
    assert fp8["computed_flops"] == pytest.approx(bf16["computed_flops"])
    assert fp8["model_flops"] == bf16["model_flops"]


def test_frozen_matrices_have_a_copy_in_fp8_which_is_gathered_in_their_place():
    job = "--model llama3-8b --ranks 8 --gpu h100 --micro-batch 4 --seq-len 4096 --lora-rank 16"
    bf16, fp8 = plan(job), plan(f"{job} --dtype fp8")
    in_blocks = PARAMETERS_8B - 2 * 128256 * 4096
    added = fp8["memory"]["adamw"]["weights"] - bf16["memory"]["adamw"]["weights"]
    assert added == pytest.approx(in_blocks / 8, rel=0.02)
    assert fp8["sent_bytes"]["gathers"] < 0.6 * bf16["sent_bytes"]["gathers"]


def test_narrow_layers_stay_in_bf16():
    job = "--model 135m --gpu h100 --dtype fp8"
    assert plan(job)["fp8_layers"] == {"in_fp8": 0, "too_small": 30 * 7, "misshapen": 0}
    assert plan(f"{job} --fp8-min-width 800")["fp8_layers"]["in_fp8"] == 30 * 3
    assert "0 matrices in FP8; 210 too small" in text_of(job)
