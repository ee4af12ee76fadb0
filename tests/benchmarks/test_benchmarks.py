"""The benchmarks on tiny inputs, and the two hosts of benchmarks/link. Speeds are not judged."""

import json
import os
import re
import signal
import subprocess
import time
import uuid

import pytest
from conftest import BIN, ROOT, living_processes, read_metrics, run_alone, run_job
from PIL import Image

BENCHMARKS = ROOT / "benchmarks"
LINK = BENCHMARKS / "link"
TWO_RANKS = (ROOT / "launch" / "mpirun", "-n", 2)
CONFIG = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
SPARSE = CONFIG | {"model_type": "qwen3_moe", "num_key_value_heads": 1, "head_dim": 32}
SPARSE |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def benchmark(name, *flags):
    return run_alone(BENCHMARKS / name, *flags, env=os.environ | {"TANDEM_BIN": str(BIN)})


def figures_of(name, folder, *flags):
    outcome = benchmark(name, "--json", folder / "figures.json", *flags)
    assert outcome.status == 0, outcome.err
    return json.loads((folder / "figures.json").read_text())


@pytest.fixture(autouse=True)
def torch_wheel():
    if not (ROOT / ".venv" / "libtorch" / "version.py").exists():
        pytest.skip("the benchmarks need torch for Python")


@pytest.fixture
def link():
    outcome = run_alone(LINK, 100, "true")
    if outcome.status == 77:
        pytest.skip(outcome.err)
    assert outcome.status == 0, outcome.err


@pytest.fixture
def model(tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps(CONFIG))
    return tmp_path / "tiny.json"


def test_bus_bandwidth_counts_what_a_rank_sends(tmp_path):
    (tmp_path / "hosts").write_text("\ufeff# hosts\r\nlocalhost slots=3  # this one\r\n")
    flags = ("--hostfile", tmp_path / "hosts", "--sizes", "3K", "--seconds", 0.01)
    timings = figures_of("collectives", tmp_path, *flags)["timings"]
    sent = {each["collective"]: each["bus_bytes_per_s"] * each["seconds"] for each in timings}
    assert sent == pytest.approx({"gather": 2048, "reduce": 2048, "all-reduce": 4096})


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("collectives --sizes 17G", "not a size up to 16G"),
        ("collectives --ranks 1", "one rank sends nothing"),
        ("collectives --hostfile /dev/null", "names no host"),
        ("scaling --ranks 2 3", "2 ranks cannot share 3 sequences"),
        ("scaling --ranks 2 3 --context-size 2", "--ranks has 3; use multiples of 2"),
        ("scaling --expert-size 2", "need a sparse --model"),
        ("compare --cases 55m-sparse:1x8 --systems ddp", "ddp runs in none of these cases"),
        ("compare --cases 55m-sparse:1x8+fp8", "is sparse"),
        ("compare --cases 1x8 --expert-size 2", "needs a case with a sparse model"),
        ("muon --lr 0", "use a number above 0"),
        ("scaling --batch 4", "such as 4x256"),
        ("scaling --model /dev/null", "cannot read '/dev/null'"),
        ("scaling --json /dev/null/figures", "cannot write '/dev/null/figures'"),
        ("compare --cases 7b:1x8", "cannot read"),
        ("compare --systems liger", "needs --device cuda"),
        ("compare --systems padded", "padded needs --fine-tuning"),
        ("compare --fine-tuning --systems ddp", "ddp is no peer in --fine-tuning"),
        ("compare --cases 1x8+fp4", "must end in +fp8 or +offload"),
        ("compare --cases 1x8+fp8 --dtype fp32", "+fp8 runs in bf16"),
        ("compare --cases 1x8+offload --systems compiled", "compiled runs in none of these cases"),
        ("compare --fine-tuning --cases 1x8+fp8", "takes no case with an option"),
        ("convergence --seeds 0", "not a whole number of 1 or more"),
        ("padding --batch 8", "such as 4x256"),
        ("collectives --mpirun='", "--mpirun: No closing quotation"),
        ("overlap --share 0", "--share is 0"),
        ("link fast true", "the rate is 'fast'"),
    ],
)
def test_bad_input_is_refused_before_any_run(command, message):
    outcome = benchmark(*command.split())
    assert outcome.status == 2
    assert message in outcome.err


@pytest.mark.parametrize("field", [{"pad_token_id": 0}, {"model_type": "qwen2"}])
def test_a_model_that_the_peers_lack_is_refused(model, field):
    model.write_text(json.dumps(CONFIG | field))
    outcome = benchmark("scaling", "--model", model)
    assert (outcome.status, "peers" in outcome.err) == (2, True)


@pytest.mark.full
@pytest.mark.parametrize("tied", [False, True])
def test_tandem_and_fsdp2_do_the_same_work_in_bf16(tmp_path, model, tied):
    model.write_text(json.dumps(CONFIG | {"tie_word_embeddings": tied, "num_key_value_heads": 1}))
    flags = ("--model", model, "--cases", "2x16", "--rounds", 1, "--steps", 1, "--dtype", "bf16")
    figures = figures_of("compare", tmp_path, *flags, "--systems", "fsdp2")["2x16"]
    (ours,), (theirs,) = figures["tandem"], figures["fsdp2"]
    assert ours["first_grad_norm"] == pytest.approx(theirs["first_grad_norm"], rel=2**-6)
    assert ours["first_grad_norm"] != theirs["first_grad_norm"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("dtype", "peers", "tolerance"),
    [("fp32", ["padded", "padding-free"], 1e-4), ("bf16", ["padding-free"], 2**-5)],
)
def test_tandem_and_peft_tune_alike(tmp_path, model, dtype, peers, tolerance):
    pytest.importorskip("peft")
    model.write_text(json.dumps(CONFIG | {"tie_word_embeddings": True, "num_key_value_heads": 1}))
    flags = ("--model", model, "--cases", "3x12", "--rounds", 1, "--steps", 2, "--dtype", dtype)
    figures = figures_of("compare", tmp_path, "--fine-tuning", *flags, "--systems", *peers)["3x12"]
    (ours,) = figures["tandem"]
    for peer, verdict in zip(peers, figures["targets"], strict=True):
        (theirs,) = figures[peer]
        for figure in ("first_loss", "first_grad_norm", "last_loss"):
            assert ours[figure] == pytest.approx(theirs[figure], rel=tolerance), (peer, figure)
        speed = theirs["step_ms"] / ours["step_ms"]
        assert (verdict["value"], verdict["met"]) == (pytest.approx(speed), speed >= 1.3)


@pytest.mark.full
def test_the_options_cases_run_on_the_emulated_gpu(tmp_path, model):
    pytest.importorskip("torchao")
    if not (BIN / "tandem-lm-emulated").exists():
        pytest.skip("built without CUDA")
    flags = ("--model", model, "--emulated", "--rounds", 1, "--steps", 1)
    flags += ("--cases", "2x16+fp8", "1x8+offload", "--systems", "without", "torchao")
    figures = figures_of("compare", tmp_path, *flags)
    fp8, offload = figures["2x16+fp8"], figures["1x8+offload"]
    norms = [fp8[system][0]["first_grad_norm"] for system in ("tandem", "without", "torchao")]
    assert len(set(norms)) == 3
    assert norms == pytest.approx([norms[0]] * 3, rel=2**-5)
    assert offload["tandem"][0]["last_loss"] == offload["without"][0]["last_loss"]


@pytest.mark.full
def test_fp8_and_a_bf16_state_learn_real_text_as_bf16_does(tmp_path):
    # At tandem-lm's own rate, chance moves one run's loss by more than 1%.
    figures = figures_of("convergence", tmp_path, "--seeds", 1, "--lr", 0.001)
    baseline = figures.pop("bf16")["losses"]
    assert max(baseline) < 3
    assert figures.keys() == {"fp8", "bf16-state"}
    for variant in figures.values():
        assert variant["losses"] != baseline
        assert sum(variant["losses"]) == pytest.approx(sum(baseline), rel=0.01)


@pytest.mark.full
def test_tandem_and_fsdp2_over_transformers_train_a_sparse_model_alike(tmp_path, model):
    model.write_text(json.dumps(SPARSE))
    flags = ("--model", model, "--cases", "2x16", "--rounds", 1, "--steps", 2, "--times-only")
    figures = figures_of("compare", tmp_path, *flags, "--expert-size", 2, "--systems", "fsdp2")
    (ours,), (theirs,) = figures["2x16"]["tandem"], figures["2x16"]["fsdp2"]
    for figure in ("first_loss", "first_grad_norm", "last_loss"):
        assert ours[figure] == pytest.approx(theirs[figure], rel=1e-4), figure


@pytest.mark.full
def test_scaling_takes_experts_split_sequences_and_muon(tmp_path, model):
    model.write_text(json.dumps(SPARSE))
    flags = ("--model", model, "--ranks", 2, 4, "--batch", "1x9", "--rounds", 1, "--steps", 1)
    flags += ("--expert-size", 2, "--context-size", 2, "--aux-loss", 0.1, "--optimizer", "muon")
    points = figures_of("scaling", tmp_path, *flags, "--modes", "weak")["points"]
    found = [(each["system"], each["ranks"], each["global_batch"]) for each in points]
    assert found == [("tandem", 2, 1), ("tandem", 4, 2)]


@pytest.mark.full
def test_padding_counts_only_the_conversations_own_tokens(tmp_path, model):
    flags = ("--model", model, "--batch", "4x40", "--rounds", 1, "--steps", 3)
    figures = figures_of("padding", tmp_path, *flags)
    runs = {name: each["runs"][0] for name, each in figures.items()}
    tokens = {name: figures[name]["tokens_per_s"] * runs[name]["step_ms"] / 1000 for name in runs}
    assert tokens["full rows"] == pytest.approx(2 * 4 * 40)
    assert tokens["packed"] == pytest.approx(tokens["padded"])
    assert tokens["packed"] == pytest.approx(tokens["full rows"], rel=0.25)
    assert runs["packed"]["padding"] < 0.05 < 0.3 < runs["padded"]["padding"]


@pytest.mark.full
def test_compare_counts_tensors_and_traffic(tmp_path, model):
    flags = ("--model", model, "--cases", "1x8", "--rounds", 1, "--steps", 1)
    figures = figures_of("compare", tmp_path, *flags, "--systems", "plain", "compiled")
    layers, root = 3 * 41_088, 2 * 64 * 64 + 64
    state_mib = 16 * (layers + root) / 2 / 2**20
    for system, mib in figures["1x8"]["tensor_mib"].items():
        assert state_mib < mib < 4 * state_mib, system
    moved = {name: each[0]["moved_bytes"] for name, each in figures["accumulation"].items()}
    one_pass = 4 * 7 * 41_088
    assert moved["by batch"] - moved["by layer"] >= 7 * (one_pass - 8 * 41_088)
    assert moved["by layer"] == moved["joined"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("program", "row", "count"),
    [
        ("loader-wait", r"70% of a step, .*%", 4),
        ("unit-overhead", r" +\d+ +-?\d+ +-?\d+ to -?\d+", 8),
    ],
)
def test_a_program_without_a_script_prints_its_table(program, row, count):
    outcome = run_job(1, program)
    assert outcome.status == 0, outcome.err
    assert len(re.findall(f"^{row}$", outcome.out, re.MULTILINE)) == count


@pytest.mark.full
def test_the_loaders_programs_read_all_sequences(tmp_path):
    if not (BIN / "loader-epochs").exists():
        pytest.skip("built without tandem::vision")
    tokens = tmp_path / "tokens.bin"
    tokens.write_bytes(bytes([7, 0]) * (8 * 1024 + 1))
    job = {"path": str(tokens), "seq_len": 1024, "batches": [4], "workers": [0], "seconds": 0}
    epochs = json.loads(run_job(1, "loader-epochs", json.dumps(job)).out)
    assert (epochs["epoch"], epochs["mean"]) == (8, 7)
    sources = run_job(1, "loader-sources", json.dumps({"tokens": str(tokens), "batch": 4}))
    assert json.loads(sources.out)["samples"] == 8


@pytest.mark.full
def test_scaling_keeps_the_global_batch_or_that_of_a_rank(tmp_path, model):
    flags = ("--model", model, "--ranks", 1, 2, "--batch", "1x8", "--rounds", 1, "--steps", 1)
    points = figures_of("scaling", tmp_path, *flags, "--plot", tmp_path / "plot.png")["points"]
    for system in ("tandem", "fsdp2"):
        own = {(each["mode"], each["ranks"]): each for each in points if each["system"] == system}
        batches = {key: each["global_batch"] for key, each in own.items()}
        assert batches == {("strong", 1): 2, ("strong", 2): 2, ("weak", 1): 1, ("weak", 2): 2}
        for mode, ideal in (("strong", 2), ("weak", 1)):
            speedup = own[mode, 1]["step_ms"] / own[mode, 2]["step_ms"]
            assert own[mode, 2]["efficiency"] == pytest.approx(speedup / ideal)
    assert Image.open(tmp_path / "plot.png").width > 1000


@pytest.mark.full
@pytest.mark.usefixtures("link")
def test_two_hosts_train_to_the_same_losses_as_one(train, tmp_path, model):
    (tmp_path / "data.bin").write_bytes(b"".join(bytes([i * i % 61, 0]) for i in range(2000)))
    flags = ("--model", model, "--data", tmp_path / "data.bin", "--seq-len", 16, "--steps", 4)
    flags += ("--global-batch", 4, "--micro-batch", 1, "--threads", 1)
    program = (BIN / "tandem-lm", "--device", "cpu", "--out", tmp_path / "out", *flags)
    outcome = run_alone(LINK, 100, *TWO_RANKS, *program)
    assert outcome.status == 0, outcome.err
    lines = read_metrics(tmp_path / "out")
    assert [line["loss"] for line in lines] == [line["loss"] for line in train(2, *flags)]


@pytest.mark.full
@pytest.mark.usefixtures("link")
def test_ranks_are_on_two_hosts_and_no_faster_than_their_link(tmp_path):
    hosts = run_alone(LINK, 100, *TWO_RANKS, "hostname").out.split()
    assert sorted(hosts) == ["tandem-host-0", "tandem-host-1"]
    timings = figures_of("collectives", tmp_path, "--link", 800, "--sizes", "4M")["timings"]
    assert max(each["bus_bytes_per_s"] for each in timings) < 1.05 * 800e6 / 8


@pytest.mark.full
@pytest.mark.usefixtures("link")
def test_the_collectives_pass_their_tests_over_tcp():
    outcome = run_alone(LINK, 10_000, *TWO_RANKS, BIN / "test-collectives", "--gtest_brief=1")
    assert outcome.status == 0, outcome.out + outcome.err


@pytest.mark.full
@pytest.mark.usefixtures("link")
def test_overlap_runs_both_systems_over_the_link(tmp_path, model):
    flags = ("--model", model, "--batch", "1x8", "--rounds", 1, "--link", 20)
    figures = figures_of("overlap", tmp_path, *flags, "--weight-buffers", 2)
    # Three layers of 41,088 floats, half of which a rank sends in 4 gathers and 3 reductions.
    least_ms = 1000 * (7 * 41_088 * 2 - 140_000) / (20e6 / 8)
    assert figures["communication_ms"] > least_ms
    off, on = (figures["runs"][name][0]["ms"] for name in ("no overlap", "2 buffers"))
    assert (
        min(off, on, *(figures["jobs"][name]["step_ms"] for name in ("tandem", "fsdp2"))) > least_ms
    )
    assert figures["hidden"]["2 buffers"] == pytest.approx((off - on) / figures["communication_ms"])
    assert figures["predicted_ms"]["no overlap"] > figures["compute_ms"] + least_ms
    assert figures["predicted_ms"]["2 buffers"] > max(figures["compute_ms"], least_ms)


@pytest.mark.full
@pytest.mark.usefixtures("link")
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_link(ending):
    mark = f"tandem-job-{uuid.uuid4()}"
    command = [LINK, 100, *TWO_RANKS, "sh", "-c", "echo up; sleep 100"]
    with subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | {"TANDEM_TEST_MARK": mark},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert [process.stdout.readline() for _ in range(2)] == [b"up\n"] * 2
        assert len(living_processes(mark)) > 4
        process.send_signal(ending)
        deadline = time.monotonic() + 10
        while living_processes(mark) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert living_processes(mark) == []
