"""tandem kernels."""

import os
import re

import pytest
from conftest import BIN, ROOT, run_alone

LAYERS = ["norm", "norm_backward", "swiglu", "swiglu_backward", "geglu", "geglu_backward"]
LAYERS += ["rotary", "qk_norm", "qk_norm_backward", "cross_entropy"]
UPDATE = ["squared_norm", "adamw", "sgd", "muon_momentum"]
FP8 = ["raise_amax", "to_fp8", "transpose_fp8", "raise_amaxes", "slices_to_fp8"]
EXPERTS = ["route", "route_backward", "sort_choices", "dispatch", "combine"]
EXPERTS += ["expert_gate", "expert_gate_backward", "store_expert_gradient"]
FORMATS = {"update": ["fp32", "bf16"], "rounding": ["bf16"], "fp8": ["bf16"], "sort": ["fp32"]}


def kernels_in_the_sources(gpu):
    for path in (ROOT / "runtime" / "src" / "kernels" / "cuda").glob("*.cu"):
        if (path.stem, gpu) == ("fp8", "sm_80"):
            continue
        formats = FORMATS.get(path.stem, ["fp32", "bf16", "fp16"])
        for name in re.findall(r"^TANDEM_KERNEL\((\w+)", path.read_text(), re.MULTILINE):
            yield from ((each, name) for each in formats)


def on_doubles(**settings):
    outcome = run_alone(BIN / "tandem-doubles", "kernels", "--tokens", 1, env=os.environ | settings)
    return outcome, [line.split() for line in outcome.out.splitlines()[1:]]


@pytest.mark.parametrize(
    "gpus", ["sm_90", pytest.param("sm_80,sm_89,sm_100,sm_120", marks=pytest.mark.full)]
)
def test_all_compile_for_each_gpu_without_one(gpus):
    outcome = run_alone(BIN / "tandem", "kernels", "--compile", gpus)
    assert (outcome.status, outcome.err) == (0, "")
    header, *rows = [line.split() for line in outcome.out.splitlines()]
    assert header[3:] == ["registers", "spilled", "bytes"]
    expected = [(gpu, *kernel) for gpu in gpus.split(",") for kernel in kernels_in_the_sources(gpu)]
    assert sorted(tuple(row[:3]) for row in rows) == sorted(expected)
    assert all(0 < int(row[3]) <= 128 for row in rows)
    # Only the kernels for unaligned rows may spill, where the assembler trades that for occupancy.
    assert [row for row in rows if row[4] != "0" and not row[2].endswith("_general")] == []


@pytest.mark.full
def test_an_old_gpu_gets_all_but_bf16():
    outcome = run_alone(BIN / "tandem", "kernels", "--compile", "sm_75")
    assert (outcome.status, outcome.err) == (0, "")
    assert {line.split()[1] for line in outcome.out.splitlines()[1:]} == {"fp32", "fp16"}


@pytest.mark.parametrize(
    ("architecture", "status", "words"),
    [
        ("sm_11a", 1, "does not know sm_11a; it knows sm_"),
        ("h100", 2, "such as sm_80"),
        ("sm_9x", 2, "such as sm_80"),
    ],
)
def test_what_cannot_be_compiled_fails(architecture, status, words):
    outcome = run_alone(BIN / "tandem", "kernels", "--compile", architecture)
    assert outcome.status == status
    assert words in outcome.err


def test_without_a_gpu_it_says_what_it_can_do():
    outcome = run_alone(BIN / "tandem", "kernels", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert outcome.status == 1
    assert "no GPU" in outcome.err
    assert "--compile" in outcome.err


def test_each_is_checked_and_timed_beside_a_copy():
    outcome, (*rows, last) = on_doubles()
    assert (outcome.status, outcome.err, last) == (0, "", ["ok", "all", "attention"])
    expected = [["ok", "fp32", name] for name in LAYERS + UPDATE + EXPERTS]
    expected += [
        ["ok", "bf16", name] for name in [*LAYERS, *UPDATE, "round_to_bf16", *FP8, *EXPERTS]
    ]
    expected += [["ok", "fp16", name] for name in LAYERS + EXPERTS]
    assert [row[:3] for row in rows] == expected
    assert all(len([float(rate) for rate in row[3:]]) == 3 for row in rows)


@pytest.mark.full
def test_a_gpu_without_fp8_passes_without_those_kernels():
    outcome, rows = on_doubles(TANDEM_DOUBLES_CAPABILITY="80")
    assert (outcome.status, outcome.err) == (0, "")
    names = {row[2] for row in rows}
    assert "round_to_bf16" in names
    assert names.isdisjoint(FP8)


@pytest.mark.full
def test_a_wrong_kernel_is_named_and_not_timed():
    outcome, rows = on_doubles(TANDEM_DOUBLES_PLANT="cross_entropy_index")
    assert outcome.status == 1
    assert [row[:5] for row in rows if row[0] != "ok"] == [
        ["FAILED", "fp32", "cross_entropy", "it", "differs"]
    ]
