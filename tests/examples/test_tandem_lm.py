"""tandem-lm as its users run it."""

import json

import pytest

SMALL = ("--seq-len", 16, "--global-batch", 6, "--steps", 6)
KEYS = {
    "step",
    "loss",
    "grad_norm",
    "lr",
    "step_ms",
    "tokens_per_s",
    "peak_rss_mib",
    "exposed_comm_ms",
}


def results(lines):
    return [value for line in lines for value in (line["loss"], line["grad_norm"])]


def test_learns_libtorchs_headers_and_ends_with_a_validation_and_a_sample(job, tmp_path):
    flags = ("--steps", 40, "--seq-len", 32, "--eval-every", 25, "--out", tmp_path)
    outcome = job(2, "tandem-lm", "--device", "cpu", *flags)
    assert (outcome.status, outcome.err) == (0, "")
    assert outcome.out.count("step 40/40") == 1
    assert "tokens/s" in outcome.out
    assert len(outcome.out.split("validation loss")[-1].split("sample:\n")[1]) > 200

    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, 41))
    assert all(line.keys() >= KEYS for line in lines)
    assert [line["step"] for line in lines if "val_loss" in line] == [25, 40]
    assert lines[0]["loss"] == pytest.approx(5.55, abs=0.2)
    assert lines[-1]["val_loss"] < 4


def test_a_rerun_is_bit_identical_and_ranks_and_recompute_change_nothing(train):
    first = results(train(3, *SMALL))
    assert results(train(3, *SMALL, "--recompute", "all", "--eval-every", 2)) == first
    assert results(train(1, *SMALL, "--micro-batch", 4)) == pytest.approx(first, rel=1e-4)
    assert results(train(3, *SMALL, "--seed", 1)) != pytest.approx(first, rel=1e-3)


def test_sharding_choices_and_a_memory_budget_change_nothing_but_rounding(train):
    first = results(train(4, *SMALL, "--global-batch", 8))
    choices = ("--weight-buffers", "all", "--no-overlap", "--memory-budget", "1GiB")
    assert results(train(4, *SMALL, "--global-batch", 8, *choices)) == first
    rounded = results(
        train(4, *SMALL, "--global-batch", 8, "--shard-size", 2, "--reduce-dtype", "bf16")
    )
    assert rounded != first
    assert rounded == pytest.approx(first, rel=0.01)


def test_plain_layers_and_the_order_of_accumulation_change_nothing_but_rounding(train):
    short_last = (*SMALL, "--global-batch", 10, "--micro-batch", 2)
    first = pytest.approx(results(train(2, *short_last)), rel=1e-4)
    by_layer = ("--accumulate-by", "layer", "--recompute", "all")
    assert results(train(2, *short_last, *by_layer, "--no-share-buffers")) == first
    assert (
        results(train(2, *short_last, *by_layer, "--plain-layers", "--register-buffers")) == first
    )


def test_a_trace_has_the_steps_of_all_ranks_and_the_timeline_those_of_the_first(job, tmp_path):
    outcome = job(2, "tandem-lm", *SMALL, "--out", tmp_path, "--trace", tmp_path / "a" / "trace")
    assert "2 rank(s) of 1 host(s)" in outcome.out

    def steps(name):
        events = json.loads((tmp_path / name).read_text())["traceEvents"]
        return [event["pid"] for event in events if event.get("cat") == "step"]

    assert (steps("a/trace"), steps("timeline.json")) == ([0, 0, 0, 1, 1, 1], [0, 0, 0])
    assert all(lane in (tmp_path / "a/trace").read_text() for lane in ("communication", "loader 0"))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_half_precision_follows_fp32(train, dtype):
    full = [line["loss"] for line in train(2, *SMALL)]
    half = [line["loss"] for line in train(2, *SMALL, "--dtype", dtype, "--recompute", 2)]
    assert half != full
    assert half == pytest.approx(full, rel=0.02)


def test_an_earlier_runs_metrics_are_kept(job, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("earlier\n")
    assert job(1, "tandem-lm", *SMALL, "--out", tmp_path).status == 0
    assert (tmp_path / "metrics.1.jsonl").read_text() == "earlier\n"
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 6


def test_help_is_printed_once(job):
    outcome = job(2, "tandem-lm", "--help")
    assert outcome.status == 0
    assert outcome.out.count("\n  --weight-decay ") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stpes", "3"], "--stpes"),
        (["--data", "no such file"], "cannot read 'no such file'"),
        (["--model", "/"], "config.json"),
        (["--global-batch", "10"], "global_batch 10 is not a multiple of 3 ranks; use 9 or 12"),
        (["--out", "/dev/null/run"], "cannot write '/dev/null/run'"),
        (["--export", "/dev/null/model"], "cannot write '/dev/null/model'"),
        (["--trace", "/dev/null/trace"], "'/dev/null' is no writable folder"),
        (["--save-every", "5"], "--save-every needs --out"),
        (["--device", "cuda"], "no GPU can be used"),
    ],
)
def test_bad_input_gets_one_message(job, flags, message):
    outcome = job(3, "tandem-lm", *flags, environment={"CUDA_VISIBLE_DEVICES": ""})
    assert outcome.status == 1
    assert len(outcome.err.splitlines()) == 1
    assert message in outcome.err
