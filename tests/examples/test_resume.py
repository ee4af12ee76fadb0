"""tandem-lm run again on the same --out, and `tandem checkpoint`."""

import contextlib
import json
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import BIN, Job, read_checkpoint, read_metrics, run_alone, run_job
from safetensors.numpy import load_file

STORED = Path(__file__).parents[1] / "runtime" / "checkpoint" / "stored"
PREEMPTED = 75
CONFIG = {
    "vocab_size": 23,
    "hidden_size": 8,
    "intermediate_size": 10,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}


class Runs:
    def __init__(self, folder):
        self.out = folder / "run é"
        self.model, self.data = folder / "small.json", folder / "data.bin"
        self.model.write_text(json.dumps(CONFIG))
        (np.arange(2000) ** 2 // 7 % 23).astype("<u2").tofile(self.data)

    def flags(self, steps, *more):
        paths = {"--model": self.model, "--data": self.data, "--out": self.out}
        return [
            *("--device", "cpu"),
            *(word for item in paths.items() if item[0] not in more for word in item),
            *("--seq-len", 8, "--global-batch", 6, "--schedule", "constant", "--warmup", 4),
            *("--steps", steps, *more),
        ]

    def run(self, ranks, steps, *more, status=0, **options):
        outcome = run_job(ranks, "tandem-lm", *self.flags(steps, *more), **options)
        assert outcome.status == status, outcome.err
        return outcome

    def saved(self):
        return sorted(int(path.name[5:]) for path in self.out.glob("checkpoints/step-????????"))

    def checkpoint(self, step):
        return self.out / "checkpoints" / f"step-{step:08}"

    def losses(self):
        return [(line["step"], line["loss"]) for line in read_metrics(self.out)]

    def lines(self):
        path = self.out / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def take_result(self):
        result = self.losses(), read_checkpoint(self.checkpoint(self.saved()[-1]))
        shutil.rmtree(self.out)
        return result


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path)


def test_the_best_checkpoint_is_kept_over_a_resume_on_other_ranks_and_exported(runs, tmp_path):
    (np.arange(200) * 5 % 23).astype("<u2").tofile(tmp_path / "other.bin")
    flags = ("--val-data", tmp_path / "other.bin", "--eval-every", 2, "--keep", 1, "--lr", 0.02)
    runs.run(2, 12, *flags, "--keep-best")
    outcome = runs.run(3, 16, *flags, "--keep-best", "--export", tmp_path / "best")
    lines = [line for line in read_metrics(runs.out) if "val_loss" in line]
    best = min(lines, key=lambda line: line["val_loss"])["step"]
    assert best < 12
    assert runs.saved() == [best, 16]
    assert f"the best checkpoint is that of step {best}," in outcome.out
    _, saved = read_checkpoint(runs.checkpoint(best))
    for name, tensor in load_file(tmp_path / "best" / "model.safetensors").items():
        assert tensor.flatten().tolist() == saved[f"model/weight/{name}"]


def test_pretrained_weights_get_a_lower_rate_but_a_run_keeps_the_one_it_had(runs, tmp_path):
    runs.run(1, 4, "--export", tmp_path / "model")
    assert read_metrics(runs.out)[-1]["lr"] == 3e-3
    runs.model, runs.out = tmp_path / "model", tmp_path / "tuned"
    runs.run(1, 4)
    runs.run(1, 5, "--lr", 3e-3)
    assert "keeping the learning rate 0.003" in runs.run(2, 6).err
    assert [line["lr"] for line in read_metrics(runs.out)[3:]] == [2e-5, 3e-3, 3e-3]


def tandem(*arguments, **options):
    return run_alone(BIN / "tandem", "checkpoint", *arguments, **options)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_a_second_run_goes_on_to_the_same_end(runs, dtype):
    runs.run(3, 20, "--dtype", dtype, "--keep", 1)
    unbroken = runs.take_result()
    runs.run(3, 10, "--dtype", dtype, "--save-every", 3, "--keep", 3)
    assert runs.saved() == [6, 9, 10]
    assert "resuming after step 10" in runs.run(3, 20, "--dtype", dtype, "--keep", 1).out
    assert "at step 20 already" in runs.run(3, 15, "--dtype", dtype).out
    assert runs.saved() == [20]
    assert runs.take_result() == unbroken


@pytest.mark.parametrize(("ranks", "more"), [(1, ()), (2, ("--plain-layers", "--dtype", "bf16"))])
def test_deterministic_runs_and_a_resumed_one_give_the_same_bits(runs, ranks, more):
    flags = ("--deterministic", "--micro-batch", 2, "--threads", 2, *more)
    results = []
    for ends in ([6], [6], [3, 6]):
        for steps in ends:
            runs.run(ranks, steps, *flags)
        results.append(runs.take_result())
    assert results[0] == results[1] == results[2]


def test_a_run_keeps_its_batches_on_ranks_that_do_not_divide_them(runs):
    runs.run(2, 6)
    unbroken = [loss for _, loss in runs.take_result()[0]]
    runs.run(2, 3)
    runs.run(4, 6)
    assert [loss for _, loss in runs.losses()] == pytest.approx(unbroken, rel=1e-6)


def test_the_moving_average_resumes_on_other_ranks_and_is_not_dropped_unasked(runs, tmp_path):
    flags = ("--ema", 0.9, "--no-ema-warmup", "--lr", 0.02)
    runs.run(1, 6, *flags, "--export", tmp_path / "unbroken")
    val_loss = read_metrics(runs.out)[-1]["val_loss"]
    _, (manifest, tensors) = runs.take_result()
    unbroken = load_file(tmp_path / "unbroken" / "model.safetensors")
    norm = unbroken["model.norm.weight"].tolist()
    assert (manifest["version"], tensors["ema.updates/value"]) == (1, [6])
    assert norm == tensors["ema.weight.model.norm.weight/value"]
    assert norm != tensors["model/weight/model.norm.weight"]

    runs.run(2, 3, *flags)
    assert "'ema'" in runs.run(1, 6, status=1).err
    runs.run(3, 6, *flags)
    line = runs.run(1, 6, *flags, "--eval-only", "--export", tmp_path / "resumed").out
    assert json.loads(line)["val_loss"] == pytest.approx(val_loss, rel=1e-5)
    for name, weights in load_file(tmp_path / "resumed" / "model.safetensors").items():
        assert weights == pytest.approx(unbroken[name], abs=1e-5)


def test_a_damaged_checkpoint_is_named_and_the_steps_after_the_last_good_one_are_redone(
    runs, tmp_path
):
    runs.run(2, 8, "--save-every", 4)
    losses = runs.losses()
    assert tandem("verify", runs.out).status == 0
    shown = tandem("inspect", runs.out).out
    assert "format 1, step 8, saved on 2 rank(s)" in shown
    assert "weight/model.embed_tokens.weight: F32 [23, 8]" in shown

    part = runs.checkpoint(8) / "rank-00001.safetensors"
    part.write_bytes(part.read_bytes()[:-1] + b"\x55")
    with (runs.out / "metrics.jsonl").open("a") as file:
        file.write('{"step":9,"lo')
    verdict = tandem("verify", runs.out)
    assert (verdict.status, f"{part}' is damaged" in verdict.out) == (1, True)
    assert tandem("export", runs.checkpoint(8), cwd=tmp_path).status == 1
    assert "exported step 4 to export-step-4" in tandem("export", runs.out, cwd=tmp_path).out
    assert "is not a checkpoint" in tandem("inspect", tmp_path / "export-step-4").err

    warning = runs.run(2, 8).err
    assert f"{part}' is damaged" in warning
    assert f"Falling back to '{runs.checkpoint(4)}'" in warning
    assert runs.losses() == losses


def test_a_changed_run_is_refused_by_name_unless_that_is_allowed(runs, tmp_path):
    runs.run(1, 4)
    before = runs.losses()
    (tmp_path / "other.json").write_text(json.dumps(CONFIG | {"rope_theta": 500}))
    (tmp_path / "other.bin").write_bytes(runs.data.read_bytes()[2:] + b"\1\0")
    changes = {
        "the model's rope_theta was": ("--model", tmp_path / "other.json"),
        "data set was": ("--data", tmp_path / "other.bin"),
        "seed was '0' and is now '1'": ("--seed", 1),
        "sequence length was '8' and is now '9'": ("--seq-len", 9),
        "global batch was '6' and is now '4'": ("--global-batch", 4),
    }
    for words, flags in changes.items():
        message = runs.run(2, 8, *flags, status=1).err
        assert (words in message, "--allow-changes" in message) == (True, True), message
    assert (runs.saved(), runs.losses()) == ([4], before)

    runs.data = runs.data.rename(tmp_path / "moved.bin")
    runs.run(1, 5, "--micro-batch", 2, "--recompute", "all")
    everything = [flag for flags in changes.values() for flag in flags]
    warning = runs.run(2, 8, *everything, "--allow-changes").err
    assert all(words in warning for words in changes)
    assert [step for step, _ in runs.losses()] == list(range(1, 9))


def test_other_starting_weights_are_a_changed_model(runs, tmp_path):
    for seed in (1, 2):
        runs.run(1, 1, "--no-save", "--seed", seed, "--export", tmp_path / f"model{seed}")
    runs.run(1, 1, "--model", tmp_path / "model1")
    message = runs.run(1, 2, "--model", tmp_path / "model2", status=1).err
    assert "starting weights were '" in message and "' and are now '" in message


def test_an_export_replaces_neither_the_starting_model_nor_trained_weights_with_new_ones(
    runs, tmp_path
):
    model = tmp_path / "model"
    runs.run(1, 1, "--no-save", "--export", model)
    assert json.loads((model / "config.json").read_text())["model_type"] == "llama"
    assert "would be lost" in runs.run(1, 1, "--model", model, "--export", model, status=1).err
    assert "no checkpoint" in runs.run(1, 1, "--eval-only", "--export", model, status=1).err


def test_eval_only_gives_the_checkpoints_loss_and_keeps_each_step_once(runs):
    runs.run(2, 4)
    before = read_metrics(runs.out)
    line = json.loads(runs.run(3, 9, "--eval-only", "--seed", 7).out)
    assert line == {"step": 4, "val_loss": pytest.approx(before[-1]["val_loss"], rel=1e-6)}
    assert read_metrics(runs.out) == [*before[:-1], before[-1] | line]
    assert runs.saved() == [4]


def test_a_resume_that_does_not_say_what_to_keep_keeps_as_the_job_before(runs):
    runs.run(1, 3, "--save-every", 1, "--keep", "all")
    runs.run(1, 5, "--save-every", 1)
    assert runs.saved() == [1, 2, 3, 4, 5]
    runs.run(1, 6, "--keep", 3)
    runs.run(1, 7)
    assert runs.saved() == [5, 6, 7]


def test_a_deterministic_run_says_that_it_resumes_under_other_kernels(runs):
    runs.run(1, 4, "--deterministic")
    assert runs.run(1, 5, "--deterministic").err == ""
    outcome = runs.run(1, 6, "--deterministic", environment={"TANDEM_KERNELS": "libtorch"})
    assert "and now has 'libtorch's kernels" in outcome.err


def test_a_second_live_job_is_refused_and_a_signal_stops_the_first(runs):
    first = Job(2, "tandem-lm", *runs.flags(10**8, "--save-every", 0))
    try:
        first.wait_until(lambda: runs.lines() > 2)
        assert "in use by another live job (process" in runs.run(1, 5, status=1).err
    finally:
        first.process.send_signal(signal.SIGUSR1)
        outcome = first.finish(60)
    assert outcome.status == PREEMPTED
    [step] = runs.saved()
    runs.run(3, step + 2)
    assert [step for step, _ in runs.losses()] == list(range(1, step + 3))


def test_a_signal_during_a_save_stops_with_no_step_saved_twice(runs):
    runs.run(
        2,
        10**8,
        "--save-every",
        1,
        "--keep",
        "all",
        disk_fault="1 pwrite 1 signal",
        status=PREEMPTED,
    )
    assert runs.saved() == list(range(1, runs.lines() + 1))
    assert len(list(runs.out.glob("checkpoints/step-*"))) == runs.lines()


def test_a_write_that_the_system_refuses_ends_the_run_and_costs_no_checkpoint(runs):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    runs.run(1, 2)
    outcome = run_alone(
        BIN / "tandem-lm",
        *runs.flags(4, "--keep", 1),
        preexec_fn=limit,
        env=os.environ | {"PMIX_MCA_gds": "hash"},
    )
    assert (outcome.status, "step 4 was not saved" in outcome.err) == (1, True), outcome.err
    assert sorted(path.name for path in (runs.out / "checkpoints").iterdir()) == [
        "lock",
        "step-00000002",
    ]
    assert tandem("verify", runs.out).status == 0


@pytest.mark.parametrize("kills", [5, pytest.param(100, marks=pytest.mark.full)])
def test_kills_at_random_moments_lose_nothing(runs, kills):
    chance = random.Random(kills)
    flags = ("--save-every", 1, "--keep", 1)
    committed, in_saves = 0, 0
    for _ in range(kills):
        job = Job(2, "tandem-lm", *runs.flags(10**8, *flags))
        if chance.random() < 0.85:  # or else during start-up and resuming
            job.wait_until(lambda least=committed: max(runs.saved(), default=0) > least)
            time.sleep(chance.uniform(0, 0.05))
        else:
            time.sleep(chance.uniform(0.3, 1.5))
        committed = max(committed, *runs.saved(), 0)
        while job.process.poll() is None:
            ranks = [pid for pid in job.processes() if is_rank(pid)]
            for pid in chance.sample(ranks, min(len(ranks), chance.choice([1, 2]))):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            if ranks:
                break
        outcome = job.finish(60)
        assert (outcome.status != 0, "damaged" in outcome.err) == (True, False), outcome.err
        assert max(runs.saved(), default=0) >= committed
        committed = max(runs.saved(), default=0)
        in_saves += any(runs.out.glob("checkpoints/.tandem-draft*"))
    print(f"{in_saves} of {kills} kills struck a save; the run got to step {committed}")
    assert committed >= kills // 2
    assert in_saves >= kills // 10

    runs.run(2, committed + 3, *flags)
    broken = runs.take_result()
    runs.run(2, committed + 3, "--keep", 1)
    assert runs.take_result() == broken


def is_rank(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text() == "tandem-lm\n"
    return False


def test_the_stored_run_of_format_1_resumes(runs):
    shutil.copytree(STORED / "format-1-lm", runs.out / "checkpoints")
    runs.run(3, 4)
    # What the run that wrote it did next.
    assert runs.losses() == [(4, pytest.approx(3.1350001, rel=1e-6))]


def test_the_stored_run_of_format_1_survives_a_blow_up_although_it_has_no_history(runs):
    shutil.copytree(STORED / "format-1-lm", runs.out / "checkpoints")
    runs.run(1, 9, "--save-every", 1, "--lr", 7)
    assert runs.saved() == [3, 8, 9]
    assert "resuming after step 3" in runs.run(1, 4, "--rollback").out
