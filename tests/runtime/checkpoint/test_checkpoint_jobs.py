"""Checkpoints across processes: other numbers of ranks, kills, signals and slow disks."""

import os
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from conftest import BIN, read_checkpoint, read_metrics, run_alone, run_job
from safetensors.numpy import load_file, save_file

STORED = Path(__file__).parent / "stored"
PREEMPTED = 75


def run(ranks, folder, steps, *fault, **options):
    return run_job(ranks, "checkpoint-job", folder, steps, *fault, deadline=120, **options)


def names(folder):
    return sorted(path.name for path in folder.glob("step-*"))


def sharded(folder):
    manifest, tensors = read_checkpoint(folder)
    return {name: tensors[name] for name, entry in manifest["tensors"].items() if "ranges" in entry}


def history(outcome):
    """For each step, the sum of the losses so far and the samples of all ranks."""
    assert outcome.status == 0, outcome.err
    sums, ids = {}, defaultdict(list)
    for words in map(str.split, outcome.out.splitlines()):
        sums[int(words[1])] = float(words[3])
        ids[int(words[1])] += words[5:]
    return sums, {step: sorted(each) for step, each in ids.items()}


def test_four_ranks_resume_on_any_number(tmp_path):
    sums, ids = history(run(4, tmp_path / "first", 10))
    saved = tmp_path / "first" / "step-00000005"
    final = sharded(tmp_path / "first" / "step-00000010")
    assert "optimizer/exp_avg_sq/model/layer4.gain" in final
    for ranks in (1, 2, 3, 6):
        folder = tmp_path / str(ranks)
        shutil.copytree(saved, folder / saved.name)
        outcome = run(ranks, folder, 10)
        assert "saved on 4 rank(s), so random streams" in outcome.err
        assert "rank 0's buffers" in outcome.err
        again = folder / "step-00000005.2"
        assert sharded(again) == sharded(saved)
        assert read_checkpoint(again)[0]["values"] == read_checkpoint(saved)[0]["values"]
        mean = "model/buffer/layer1.norm.running_mean"
        assert read_checkpoint(again)[1][mean] == read_checkpoint(saved)[1][mean][:1] * ranks

        later_sums, later_ids = history(outcome)
        assert later_ids == {step: ids[step] for step in range(6, 11)}
        assert later_sums[10] == pytest.approx(sums[10], rel=1e-5)
        for name, values in sharded(folder / "step-00000010").items():
            assert values == pytest.approx(final[name], rel=1e-4, abs=1e-5), name


def test_an_optimizer_of_ones_own_resumes_on_another_number_of_ranks(tmp_path):
    first, later = tmp_path / "first", tmp_path / "later"
    sums, _ = history(run(3, first, 10, "own-optimizer"))
    shutil.copytree(first / "step-00000005", later / "step-00000005")
    later_sums, _ = history(run(2, later, 10, "own-optimizer"))

    saved = sharded(first / "step-00000005")
    assert {f"optimizer/{part}/model/head" for part in ("mean", "square", "step")} <= set(saved)
    assert sharded(later / "step-00000005.2") == saved
    assert later_sums[10] == pytest.approx(sums[10], rel=1e-5)
    final = sharded(first / "step-00000010")
    for name, values in sharded(later / "step-00000010").items():
        assert values == pytest.approx(final[name], rel=1e-4, abs=1e-5), name


def test_a_kill_at_each_call_of_a_save_loses_nothing_and_ends_bit_identical(tmp_path):
    assert run(2, tmp_path / "unbroken", 20, "dropout").status == 0
    folder = tmp_path / "checkpoints"
    assert run(2, folder, 10, "dropout").status == 0
    # A job starts by saving step 10 again, which has every phase: write, commit and prune.
    kills = 0
    for rank in (1, 0):
        for call in range(1, 40):
            outcome = run(2, folder, 10, "dropout", disk_fault=f"{rank} any {call} kill")
            assert "damaged" not in outcome.err
            assert run_alone(BIN / "tandem", "checkpoint", "verify", folder).status == 0
            assert {name[:13] for name in names(folder)} == {"step-00000005", "step-00000010"}
            if outcome.status == 0:
                break
            kills += 1
    assert (outcome.status, kills >= 15) == (0, True)
    assert run(2, folder, 20, "dropout").status == 0
    unbroken = read_checkpoint(tmp_path / "unbroken" / "step-00000020")
    assert read_checkpoint(folder / "step-00000020") == unbroken
    assert list(folder.glob(".*")) == []


@pytest.mark.parametrize(
    ("ranks", "fault"), [(3, "2 any 1-6 1.5"), (3, "0 any 5-10 1.5"), (1, "0 any 3-8 1.5")]
)
def test_a_slow_save_does_not_trip_the_timeout(tmp_path, ranks, fault):
    folder = tmp_path / "checkpoints"
    outcome = run(ranks, folder, 10, disk_fault=fault, environment={"TANDEM_TEST_TIMEOUT": "4"})
    assert (outcome.status, outcome.err, outcome.seconds > 9) == (0, "", True)
    assert names(folder) == ["step-00000005", "step-00000010"]


def test_a_rank_that_freezes_in_the_last_save_does(tmp_path):
    options = {"disk_fault": "2 pwrite 1 stop", "environment": {"TANDEM_TEST_TIMEOUT": "4"}}
    outcome = run(3, tmp_path / "checkpoints", 5, **options)
    assert outcome.status == 1
    assert "rank 2 does not answer" in outcome.err


@pytest.mark.parametrize(
    ("fault", "disk_fault", "words"),
    [
        ("throw-in-save", None, "rank 2: the first cause"),
        ("lone-save", None, "rank 2 came to 'Checkpoints::save'"),
        ("lone-export", None, "rank 0 came to 'export_weights'"),
        ("own-folder", None, "a file system that all hosts share"),
        ("no-handler", None, "signal 10"),
        ("", "1 pwrite 1 full", "step 5 was not saved: rank 1: cannot write"),
    ],
)
def test_a_fault_around_a_save_ends_the_job_with_its_cause(tmp_path, fault, disk_fault, words):
    outcome = run(3, tmp_path / "checkpoints", 5, fault, disk_fault=disk_fault)
    assert outcome.status != 0
    assert words in outcome.err


@pytest.mark.parametrize("fault", ["signal-in-step", "signal-in-eval"])
def test_a_signal_to_one_rank_makes_all_save_once_and_stop(tmp_path, fault):
    assert run(3, tmp_path, 10, fault).status == PREEMPTED
    assert names(tmp_path) == ["step-00000003"]


def test_the_stored_checkpoint_of_format_1_opens_whole(tmp_path):
    stored = STORED / "format-1" / "step-00000005"
    for ranks in (2, 3):
        folder = tmp_path / str(ranks)
        shutil.copytree(stored, folder / stored.name)
        sums, ids = history(run(ranks, folder, 6))
        again = folder / "step-00000005.2"
        assert sharded(again) == sharded(stored)
        assert read_checkpoint(again)[0]["values"] == read_checkpoint(stored)[0]["values"]
        if ranks == 2:
            # Its release did not record the sizes and times of data files; this data set has none.
            expected = read_checkpoint(stored)[1] | {"data/files": [[], []]}
            assert read_checkpoint(again)[1] == expected
        # What the run that wrote it did next.
        assert sums[6] == pytest.approx(64.4283985, rel=1e-5)
        assert " ".join(ids[6]) == "13 16 22 23 29 31 36 4 41 42 5 6"


def test_the_stored_checkpoint_of_format_2_opens_on_other_ranks_without_its_base(tmp_path):
    stored = STORED / "format-2" / "step-00000005"
    manifest = read_checkpoint(stored)[0]
    assert (manifest["version"], manifest["ranks"]) == (2, 2)
    assert {name for name in sharded(stored) if name.startswith("model/weight/layer5")} == {
        "model/weight/layer5.a",
        "model/weight/layer5.b",
    }
    for ranks in (1, 3):
        folder = tmp_path / str(ranks)
        shutil.copytree(stored, folder / stored.name)
        sums, _ = history(run(ranks, folder, 6, "adapter"))
        again = folder / "step-00000005.2"
        assert sharded(again) == sharded(stored)
        assert read_checkpoint(again)[0]["frozen"] == manifest["frozen"]
        # What the run that wrote it did next.
        assert sums[6] == pytest.approx(65.0582034, rel=1e-5)

    shown = run_alone(BIN / "tandem", "checkpoint", "inspect", stored).out
    assert "frozen/layer5.weight: [17, 17]" in shown
    assert "adapter/layer5.weight: scale 0.5" in shown


def train_sparse(ranks, folder, *flags):
    """The run that wrote the stored checkpoint of format 3, on 4 ranks with an expert size of 2."""
    data = folder / "data.bin"
    (np.arange(400) ** 2 % 13).astype("<u2").tofile(data)
    os.utime(data, (0, 0))
    outcome = run_job(
        ranks,
        *("tandem-lm", "--device", "cpu", "--out", folder, "--data", data, "--val-data", data),
        *("--model", STORED / "format-3" / "step-00000002" / "files" / "config.json"),
        *("--seq-len", 8, "--global-batch", 12, "--lr", 0.05, "--schedule", "constant"),
        *("--warmup", 0, *flags),
    )
    assert outcome.status == 0, outcome.err
    return read_metrics(folder)


def test_the_stored_checkpoint_of_format_3_opens_at_other_expert_sizes(tmp_path):
    stored = STORED / "format-3" / "step-00000002"
    manifest = read_checkpoint(stored)[0]
    ranges = manifest["tensors"]["model/weight/model.layers.0.mlp.experts.gate_up_proj"]["ranges"]
    assert (manifest["version"], manifest["ranks"]) == (3, 4)
    assert sorted(ranges, key=lambda each: each[1]) != ranges
    for ranks in (1, 3):
        folder = tmp_path / str(ranks)
        shutil.copytree(stored, folder / "checkpoints" / stored.name)
        lines = train_sparse(ranks, folder, "--expert-size", ranks, "--steps", 4)
        # What the run that wrote it did next.
        assert [line["step"] for line in lines] == [3, 4]
        assert [line["loss"] for line in lines] == pytest.approx([1.8581558, 1.5863355], rel=1e-5)


def test_the_tool_merges_adapters_into_the_base_that_it_is_given_and_no_other(tmp_path):
    stored = STORED / "format-2" / "step-00000005"
    weight = ((np.arange(17 * 17) % 13 - 6) / 16).astype(np.float16).reshape(17, 17)
    base = {"layer5.weight": weight, "layer5.bias": weight[0], "layer5.gain": weight[0]}
    (tmp_path / "base").mkdir()

    def export(*flags):
        save_file(base, tmp_path / "base" / "model.safetensors")
        return run_alone(BIN / "tandem", "checkpoint", "export", stored, tmp_path / "out", *flags)

    assert "came from no file" in export().err
    assert "no best checkpoint" in export("--best").err
    assert export("--base", tmp_path / "base").status == 0
    merged = load_file(tmp_path / "out" / "model.safetensors")
    a, b = (np.array(sharded(stored)[f"model/weight/layer5.{name}"]) for name in "ab")
    expected = weight + 0.5 * b.reshape(17, 3) @ a.reshape(3, 17)
    assert merged["layer5.weight"] == pytest.approx(expected, abs=1e-7)
    assert "layer5.a" not in merged

    base["layer5.gain"] = weight[1]
    assert "not the frozen weight" in export("--base", tmp_path / "base").err
