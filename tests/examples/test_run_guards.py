"""What a run that goes wrong, or is given the wrong output, must not replace."""

import shutil

import pytest
from safetensors.numpy import load_file, save_file
from test_resume import Runs, tandem


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path)


@pytest.mark.parametrize(("rate", "skips_all"), [(3e4, True), (7, False)])
def test_a_run_that_blows_up_keeps_its_last_healthy_checkpoint_and_rolls_back(
    runs, rate, skips_all
):
    flags = ("--save-every", 5, "--threads", 1)
    assert runs.run(1, 30, *flags).err == ""
    assert runs.saved() == [25, 30]
    healthy = runs.losses()
    advice = (
        f"healthy checkpoint is '{runs.checkpoint(30)}'; to go back to that, resume with --roll"
    )
    assert runs.run(2, 45, *flags, "--lr", rate).err.count(advice) == 1
    message = runs.run(1, 60, *flags, "--lr", rate, status=int(skips_all)).err
    assert (advice in message, "trained nothing" in message) == (True, skips_all)
    assert runs.saved() == [30, 55, 60]
    assert advice in tandem("inspect", runs.out).out
    ruined = (runs.out / "metrics.jsonl").read_text()

    assert "2 later checkpoint(s) stay" in runs.run(1, 40, *flags, "--rollback").err
    assert (runs.out / "metrics.1.jsonl").read_text() == ruined
    assert "resuming after step 40" in runs.run(1, 45, *flags, "--rollback").out
    assert runs.saved() == [40, 45]
    assert len(list(runs.out.glob("checkpoints/*.diverged"))) == 2
    assert runs.losses()[:30] == healthy
    assert [step for step, _ in runs.losses()] == list(range(1, 46))
    assert max(loss for _, loss in runs.losses()) < 3.2
    assert "no sign of divergence" in tandem("inspect", runs.out).out


def test_a_run_that_skipped_every_step_fails_and_exports_nothing(runs, tmp_path):
    model, export = tmp_path / "model", tmp_path / "export"
    runs.run(1, 1, "--no-save", "--export", model)
    shutil.copytree(model, export)
    earlier = contents(export)
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"][:] = 3e38
    save_file(weights, model / "model.safetensors")
    for steps, more in ((2, ()), (4, ("--export", export))):
        outcome = runs.run(2, steps, "--model", model, *more, status=1)
        assert "every step was skipped" in outcome.err
    assert tandem("export", runs.out, export).status == 1
    outcome = tandem("export", runs.out, tmp_path / "other")
    assert (outcome.status, "every step was skipped" in outcome.err) == (1, True)
    assert contents(export) == earlier


def test_a_resumed_job_that_skips_all_its_steps_fails(runs):
    runs.run(1, 2, "--lr", 1e12, "--warmup", 0)
    assert "all 3 steps since resuming were skipped" in runs.run(1, 5, status=1).err


def test_weights_that_are_not_finite_fail_the_run_and_are_not_exported(runs, tmp_path):
    export = tmp_path / "export"
    runs.run(1, 2, "--export", export)
    earlier = contents(export)
    ruinous = ("--lr", 1e30, "--weight-decay", 1e30, "--keep", 1, "--export", export)
    assert "values that are not finite" in runs.run(2, 3, *ruinous, status=1).err
    assert tandem("export", runs.out, export).status == 1
    outcome = tandem("export", runs.out, tmp_path / "other")
    assert (outcome.status, "values that are not finite" in outcome.err) == (1, True)
    assert f"healthy checkpoint is '{runs.checkpoint(2)}'" in outcome.err
    assert (runs.saved(), contents(export)) == ([2, 3], earlier)


def test_a_diverged_run_does_not_replace_an_export(runs, tmp_path):
    export, beside = tmp_path / "export", tmp_path / "export.diverged"
    runs.run(1, 2, "--export", export)
    runs.run(1, 3, "--export", export)
    earlier = contents(export)
    assert f"are in '{beside}'" in runs.run(2, 4, "--lr", 1e6, "--export", export, status=1).err
    outcome = tandem("export", runs.out, export)
    assert (outcome.status, "stays" in outcome.err, contents(export)) == (1, True, earlier)
    assert tandem("export", runs.out, tmp_path / "other").status == 0
    weights = [(each / "model.safetensors").read_bytes() for each in (beside, tmp_path / "other")]
    assert weights[0] == weights[1] != (export / "model.safetensors").read_bytes()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {path: path.read_bytes() for path in files}


def test_no_output_replaces_an_input_or_a_checkpoint(runs, tmp_path):
    export, trace = tmp_path / "export", tmp_path / "trace.json"
    runs.run(1, 1, "--export", export, "--trace", trace)
    (tmp_path / "link").symlink_to(runs.data)
    (tmp_path / "run.toml").write_text("seed = 0\n")
    (tmp_path / "links").mkdir()
    for path in export.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    before = contents(tmp_path)
    cases = [
        ("would be lost", "--trace", tmp_path / "link"),
        ("would be lost", "--trace", tmp_path / "run.toml", "--config", tmp_path / "run.toml"),
        ("a run's checkpoints", "--trace", runs.checkpoint(1) / "manifest.json"),
        ("also written for --out", "--trace", runs.out / "checkpoints" / ".." / "metrics.jsonl"),
        ("a run's checkpoints", "--export", runs.checkpoint(2)),
        ("which the run reads", "--export", export, "--model", tmp_path / "links"),
    ]
    for words, *flags in cases:
        outcome = runs.run(1, 2, *flags, status=1)
        assert (words in outcome.err, outcome.out) == (True, ""), outcome.err
    assert "a run's checkpoints" in tandem("export", runs.out, runs.checkpoint(1) / "files").err
    assert contents(tmp_path) == before
    runs.run(1, 2, "--export", export, "--trace", trace)
    assert trace.read_bytes() != before[trace]
