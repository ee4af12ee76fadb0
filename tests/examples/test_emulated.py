"""tandem-lm on an emulated GPU: the CUDA back end, with the kernels' own sources on the host.

That program ends with an error at any race, and at any fallback that TANDEM_KERNELS does not allow.
"""

import shutil
import uuid

import pytest
from conftest import BIN, read_checkpoint, read_metrics, run_job
from test_hugging_face import (
    BATCH,
    CLIP,
    DECAY,
    LENGTH,
    LR,
    STEPS,
    VOCABULARY,
    reference,
    torch,
    transformers,
    write_tokens,
)

SHORT = ("--steps", 3, "--seq-len", 8, "--global-batch", 2, "--val-fraction", 0)
FP8 = ("--dtype", "fp8", "--fp8-min-width", 0)
OURS = "Tandem's kernels, compiled for sm_90"


@pytest.fixture
def emulate(tmp_path):
    def run(*flags, ranks=2, on_last_rank=(), **environment):
        out = tmp_path / str(uuid.uuid4())
        command = ["--device", "cuda", "--out", out, "--no-save", *flags]
        if on_last_rank:
            program = BIN / "tandem-lm-emulated"
            command += [":", "-n", 1, "env", *on_last_rank, program, *command]
            ranks -= 1
        outcome = run_job(ranks, "tandem-lm-emulated", *command, environment=environment)
        return outcome, read_metrics(out) if outcome.status == 0 else None

    return run


@pytest.fixture
def short(tmp_path):
    write_tokens(tmp_path / "short.bin", 9)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=160,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=4,
    )
    config.save_pretrained(tmp_path / "short")
    return (*SHORT, "--model", tmp_path / "short" / "config.json", "--data", tmp_path / "short.bin")


def losses(lines):
    return [line["loss"] for line in lines]


def test_it_learns_real_text_in_bf16_on_our_kernels(emulate):
    outcome, lines = emulate("--steps", 30, "--seq-len", 16, "--global-batch", 12)
    assert (outcome.status, outcome.err) == (0, "")
    assert "in bfloat16 on 2 rank(s)" in outcome.out
    assert OURS in outcome.out
    assert lines[0]["loss"] == pytest.approx(5.55, abs=0.2)
    assert lines[-1]["val_loss"] < 4


ODD = {"hidden_size": 45, "intermediate_size": 101, "head_dim": 10, "num_attention_heads": 3}
EVEN = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "num_attention_heads": 4}


@pytest.mark.parametrize(
    ("family", "settings", "ranks", "flags"),
    [
        ("llama", EVEN | {"num_key_value_heads": 2}, 2, ()),
        ("llama", ODD | {"attention_bias": True, "mlp_bias": True}, 2, ("--recompute", "all")),
        ("mistral", ODD | {"sliding_window": 7}, 2, ()),
        ("mistral", EVEN | {"sliding_window": 5}, 1, ()),
        ("qwen2", ODD | {"tie_word_embeddings": True}, 2, ("--accumulate-by", "layer")),
    ],
)
def test_in_fp32_it_follows_transformers(tmp_path, emulate, family, settings, ranks, flags):
    torch.manual_seed(0)
    common = {"vocab_size": VOCABULARY, "num_hidden_layers": 3, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.1, **common | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # biases and norms too
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "model")
    windows = write_tokens(tmp_path / "train.bin", 27)
    expected, norms, val_loss = reference(model, windows, write_tokens(tmp_path / "val.bin", 7))

    outcome, lines = emulate(
        *("--model", tmp_path / "model", "--data", tmp_path / "train.bin", "--no-shuffle"),
        *("--val-data", tmp_path / "val.bin", "--seq-len", LENGTH, "--steps", STEPS),
        *("--global-batch", BATCH, "--micro-batch", 2, "--lr", LR, "--schedule", "constant"),
        *("--warmup", 0, "--weight-decay", DECAY, "--clip", CLIP, "--dtype", "fp32", *flags),
        ranks=ranks,
    )
    assert (outcome.status, outcome.err) == (0, "")
    assert OURS in outcome.out
    assert losses(lines) == pytest.approx(expected, rel=0, abs=1e-4)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=0, abs=1e-4)
    assert lines[-1]["val_loss"] == pytest.approx(val_loss, rel=0, abs=1e-4)


def test_a_deterministic_run_gives_the_same_bits_when_resumed(tmp_path, job, short):
    def run(name, *ends):
        flags = ("--deterministic", "--schedule", "constant", "--warmup", 0, *short[2:])
        for steps in ends:
            outcome = job(
                2, "tandem-lm-emulated", *flags, "--steps", steps, "--out", tmp_path / name
            )
            assert (outcome.status, outcome.err) == (0, "")
        return read_checkpoint(tmp_path / name / "checkpoints" / "step-00000004")[1]

    assert run("unbroken", 4) == run("resumed", 2, 4)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, FP8),
        (2, ("--dtype", "fp32", "--ema", 0.5)),
        (2, (*FP8, "--state-dtype", "bf16", "--shard-embeddings", "on")),
    ],
)
def test_offloading_gives_the_same_figures(emulate, short, ranks, flags):
    def run(*more):
        outcome, lines = emulate(*short, "--micro-batch", 1, *flags, *more, ranks=ranks)
        assert (outcome.status, outcome.err) == (0, "")
        assert OURS in outcome.out
        return [(line["loss"], line["grad_norm"]) for line in lines]

    assert run("--offload", "optimizer") == run()


def test_fp8_needs_a_gpu_that_has_it(emulate, short):
    outcome, _ = emulate(*short, *FP8, TANDEM_DOUBLES_CAPABILITY="80")
    assert (outcome.status, len(outcome.err.splitlines())) == (1, 1)
    assert "sm_89" in outcome.err
    outcome, _ = emulate(*short, "--state-dtype", "bf16", TANDEM_DOUBLES_CAPABILITY="80")
    assert (outcome.status, outcome.err) == (0, "")


@pytest.mark.parametrize(("algorithms", "warns"), [("Ring", False), ("^NVLS", True)])
def test_deterministic_warns_of_sums_in_a_switch(emulate, short, algorithms, warns):
    outcome, _ = emulate(*short, "--deterministic", NCCL_ALGO=algorithms)
    assert (outcome.status, "NVLink switch" in outcome.err) == (0, warns)


def test_a_race_or_a_fallback_fails_the_run(emulate, short):
    outcome, _ = emulate(*short, TANDEM_DOUBLES_FAIL="cudaStreamWaitEvent:40")
    assert outcome.status != 0
    assert "races with" in outcome.err
    outcome, _ = emulate(*short, on_last_rank=["TANDEM_DOUBLES_PLANT=norm_barrier"])
    assert (outcome.status, len(outcome.err.splitlines())) == (1, 1)
    assert "allows no fallback, but norm failed its check: on rank 1" in outcome.err


def test_all_ranks_leave_the_kernels_that_one_cannot_use(emulate, short):
    def run(*on_last_rank):
        outcome, lines = emulate(
            *short, "--dtype", "fp32", on_last_rank=on_last_rank, TANDEM_KERNELS="auto"
        )
        assert outcome.status == 0, outcome.err
        return outcome, [line[key] for line in lines for key in ("loss", "grad_norm")]

    _, ours = run()
    declined, libtorchs = run("TANDEM_KERNELS=libtorch")
    assert "libtorch's kernels, as TANDEM_KERNELS asks" in declined.out
    assert declined.err == ""
    assert libtorchs != ours
    assert libtorchs == pytest.approx(ours, rel=1e-5)

    unloadable, figures = run("TANDEM_DOUBLES_FAIL=cudaLibraryLoadData:1")
    assert "libtorch's kernels, since none of our own passed" in unloadable.out
    assert figures == libtorchs

    wrong, figures = run("TANDEM_DOUBLES_PLANT=cross_entropy_index")
    assert "libtorch's kernels for cross_entropy, where ours failed" in wrong.out
    assert len(wrong.err.splitlines()) == 1
    assert "cross_entropy failed its check" in wrong.err
    assert figures == pytest.approx(ours, rel=1e-5)


def test_a_setting_that_is_no_choice_is_named(emulate, short):
    outcome, _ = emulate(*short, on_last_rank=["TANDEM_KERNELS=triton"])
    assert (outcome.status, len(outcome.err.splitlines())) == (1, 1)
    assert "TANDEM_KERNELS is 'triton'; use auto, tandem or libtorch" in outcome.err


def test_the_cache_is_filled_then_read_and_its_damage_costs_nothing(tmp_path, emulate, short):
    folder = tmp_path / "a cache" / "kernels"

    def run():
        outcome, lines = emulate(*short, "--dtype", "fp32", TANDEM_CACHE=str(folder.parent))
        assert (outcome.status, outcome.err) == (0, "")
        return losses(lines), {path: path.stat().st_ino for path in folder.iterdir()}

    figures, files = run()
    assert len(files) == 6
    first, second, third, *untouched = files
    shutil.copy(first, second)
    third.write_bytes(third.read_bytes()[:-100])
    again, later = run()
    assert again == figures
    assert later.keys() == files.keys()
    assert second.read_bytes() != first.read_bytes()
    assert all(later[path] == files[path] for path in (first, *untouched))
