"""tandem-lm's checkpoints and exports, as offloading, the state's dtype, FP8 and ranks change."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from test_resume import CONFIG, Runs, tandem

WIDE = CONFIG | {"hidden_size": 16, "intermediate_size": 24, "tie_word_embeddings": False}
FP8 = ("--dtype", "fp8", "--fp8-min-width", 0)
OFFLOAD = ("--offload", "optimizer")
BF16_STATE = ("--state-dtype", "bf16")
UNITS = ("--shard-embeddings", "on")
ALL = (*FP8, *OFFLOAD, *BF16_STATE, *UNITS)


@pytest.fixture
def runs(tmp_path):
    runs = Runs(tmp_path)
    runs.model.write_text(json.dumps(WIDE))
    return runs


def bits_in(folder, file="model.safetensors"):
    return {name: each.view("<u4").tolist() for name, each in load_file(folder / file).items()}


def saved_bits(runs, *flags):
    folder = runs.out.parent / "by the tool"
    outcome = tandem("export", runs.out, folder, *flags)
    assert outcome.status == 0, outcome.err
    return bits_in(folder)


def loaded_bits(runs, ranks, *flags):
    folder = runs.out.parent / "by the trainer"
    runs.run(ranks, 1, *flags, "--eval-only", "--export", folder)
    return bits_in(folder)


def nearest_bf16(bits):
    bits = np.array(bits)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).tolist()


def test_a_run_moves_between_the_options_and_ranks(runs):
    runs.run(2, 2)
    wide = saved_bits(runs)
    rounded = {name: nearest_bf16(bits) for name, bits in wide.items()}
    assert rounded != wide
    assert loaded_bits(runs, 3, *ALL) == rounded

    outcome = runs.run(1, 4, *ALL)
    assert "resuming after step 2" in outcome.out
    assert "rounded to the nearest bf16" in outcome.err
    assert "8 linear layer(s) run in FP8, and 6 stay in bf16: 6 with a width" in outcome.out
    assert "the embedding and the head are units" in outcome.out
    assert "MiB per rank in host memory" in outcome.out
    assert "weight/lm_head.weight: BF16 [23, 16]" in tandem("inspect", runs.out).out
    assert tandem("verify", runs.out).status == 0

    assert loaded_bits(runs, 2) == saved_bits(runs) != rounded
    assert "resuming after step 4" in runs.run(3, 6, *OFFLOAD).out


def test_with_all_options_a_resumed_run_has_the_same_average_and_best_checkpoint(runs, tmp_path):
    (np.arange(200) * 5 % 23).astype("<u2").tofile(tmp_path / "other.bin")
    flags = (*ALL, "--val-data", tmp_path / "other.bin", "--ema", 0.5, "--lr", 0.02)
    flags += ("--keep-best", "--eval-every", 2, "--export", tmp_path / "export")
    results = []
    for ends in ([12], [6, 12]):
        for steps in ends:
            outcome = runs.run(2, steps, *flags)
        assert "the best checkpoint is that of step 12" not in outcome.out
        results.append((runs.losses(), saved_bits(runs), bits_in(tmp_path / "export")))
        assert results[-1][2] != saved_bits(runs, "--best"), "the export is of the average"
        shutil.rmtree(runs.out)
    assert results[0] == results[1]


@pytest.mark.parametrize("options", [ALL, pytest.param(OFFLOAD, marks=pytest.mark.full)])
def test_adapters_are_exported_as_they_were_saved(runs, tmp_path, options):
    base, adapter, merged = (tmp_path / name for name in ("base", "adapter", "merged"))
    runs.run(1, 1, "--no-save", "--export", base)
    flags = ("--model", base, "--lora-rank", 2, "--lr", 0.02, *options)
    runs.run(2, 3, *flags, "--export-adapter", adapter, "--export", merged)
    assert bits_in(merged) == saved_bits(runs) != bits_in(base)
    name = "model.layers.1.self_attn.q_proj"
    matrices = load_file(adapter / "adapter_model.safetensors")
    a, b = (matrices[f"base_model.model.{name}.lora_{each}.weight"] for each in "AB")
    before, after = (
        load_file(each / "model.safetensors")[f"{name}.weight"] for each in (base, merged)
    )
    np.testing.assert_allclose(after, before + 2 * b @ a, rtol=0, atol=1e-7)


def test_what_cannot_work_is_refused_before_the_model_is_built(runs):
    refusal = runs.run(1, 1, *FP8, "--plain-layers", status=1)
    assert "leave out --plain-layers" in refusal.err
    assert not runs.out.exists()
    runs.model.write_text(json.dumps(WIDE | {"hidden_size": 1 << 16, "num_hidden_layers": 1000}))
    assert "too little host memory" in runs.run(2, 1, *OFFLOAD, status=1).err


def test_a_model_that_is_too_small_for_fp8_trains_in_bf16_and_says_so(runs):
    assert "no layer runs in FP8" in runs.run(1, 3, "--dtype", "fp8").out
    asked_for_fp8 = runs.take_result()
    runs.run(1, 3, "--dtype", "bf16")
    assert runs.take_result() == asked_for_fp8
