"""`tandem plan` with FP8, offloading, a bf16 state and units of the embedding and head."""

import filecmp
import functools
import itertools
import json
import re

import pytest
from conftest import BIN, ROOT, run_alone, run_job
from test_plan import write_model, write_tokens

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


@pytest.mark.parametrize("flags", ["", "--dtype fp8", "--state-dtype bf16", "--ranks 8"])
def test_offloading_does_not_move_the_embedding_and_head(flags):
    job = f"{ONE_H100} {flags}"
    assert plan(f"{job} --offload optimizer")["embedding_units"] == plan(job)["embedding_units"]


def test_nor_does_it_in_the_trainer_where_units_would_halve_its_buffers(tmp_path):
    model = write_model(tmp_path, (65536, 128, 128, 1, 4, 2))
    job = ("--model", model, "--seq-len", 16, "--dtype", "bf16", "--global-batch", 4)
    on, off = (
        plan(f"--offload optimizer --shard-embeddings {each}", *job) for each in ("on", "off")
    )
    assert off["peak_bytes"] - on["peak_bytes"] > GIB / 4
    exports = []
    for offload in ("none", "optimizer"):
        outcome = run_job(
            *(1, BIN / "tandem-lm", *job, "--micro-batch", 2, "--steps", 2, "--device", "cpu"),
            *("--data", write_tokens(tmp_path), "--token-dtype", "u16", "--val-fraction", 0),
            *("--deterministic", "--offload", offload, "--export", tmp_path / offload),
        )
        assert outcome.status == 0, outcome.err
        assert "the head are units" not in outcome.out
        exports.append(tmp_path / offload / "model.safetensors")
    assert filecmp.cmp(*exports, shallow=False)


def advice_in(text):
    return re.findall(r"^  (--.*)  \((.*)\)$", text, re.MULTILINE)


def followed(job, advice):
    for flag in re.findall(r"without (\S+)", advice):
        job = re.sub(flag + r"( \d+)?", "", job)
    return job + " " + re.sub(r"without \S+", "", advice)


@pytest.mark.parametrize(
    "job",
    [
        ONE_H100,
        "--model llama3-70b --gpu h100 --ranks 8 --seq-len 4096",
        "--model llama3-70b --gpu h100 --ranks 4 --shard-size 4 --seq-len 4096 --micro-batch 2",
        "--model llama3-70b --gpu h200 --ranks 256 --seq-len 8192 --micro-batch 2"
        " --weight-buffers all --reduce-dtype bf16 --memory 280GiB",
        "--model llama3-8b --gpu h100 --memory 24GiB --ranks 3",
        "--model llama3-8b --gpu h100 --ranks 8 --seq-len 8192 --micro-batch 4 --plain-layers",
        "--model llama3-8b --gpu h100 --seq-len 4096 --state-dtype bf16 --dtype fp8"
        " --fp8-min-width 1536",
    ],
)
def test_all_advice_plans_the_job_that_it_describes(job):
    first = plan(job)
    plan_with = functools.cache(lambda flags: plan(followed(job, flags)))
    lines = advice_in(text_of(job))
    assert lines
    for flags, notes in lines:
        changed = plan_with(flags)
        assert changed["fits"], flags
        assert changed["job"]["shard_size"] == changed["job"]["ranks"]
        added = changed["job"]["global_batch"] - first["job"]["global_batch"]
        if "--ranks" in flags:
            assert 0 <= added < changed["job"]["ranks"]
        else:
            assert added == 0, flags
            assert f"; {changed['step_seconds']:.2f} s a step" in notes
        assert notes.startswith(f"{changed['total_bytes'] / GIB:.2f} GiB")
    for remedy in first["remedies"]:
        changed = plan_with(remedy["flags"])
        for key in ("total_bytes", "host_bytes", "step_seconds"):
            assert remedy[key] == changed[key], remedy["flags"]


@pytest.mark.full
def test_more_cpu_ranks_are_given_the_memory_that_they_would_otherwise_share(tmp_path):
    model = ("--model", write_model(tmp_path, (256, 2048, 8192, 1000, 16, 16)))
    job = "--seq-len 8 --micro-batch 1"
    flags = next(flags for flags, _ in advice_in(text_of(job, *model)) if "--ranks" in flags)
    assert plan(f"{job} {flags}", *model)["fits"]


@pytest.mark.parametrize(
    ("job", "ranks", "fewer"),
    [
        ("--model llama3-8b --memory 24GiB --ranks 1", 4, 3),
        ("--model llama3-8b --memory 24GiB --ranks 3", 4, 3),
        ("--model llama3-70b --memory 40GiB --ranks 3", 24, 16),
    ],
)
def test_the_fewest_ranks_that_fit_are_named(job, ranks, fewer):
    job += " --gpu h100"
    assert f"would fit on {ranks} ranks" in text_of(job)
    lean = f"{job} --ranks {fewer} --micro-batch 1 --recompute all"
    for offload, units in itertools.product(("none", "optimizer"), ("on", "off")):
        assert not plan(lean, "--offload", offload, "--shard-embeddings", units)["fits"]


def test_a_job_that_does_not_fit_is_told_the_fastest_flags_with_which_it_does():
    remedies = plan(ONE_H100)["remedies"]
    lines = advice_in(text_of(ONE_H100))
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
