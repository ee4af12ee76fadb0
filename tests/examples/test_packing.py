"""Packed conversations, documents with boundaries and mixtures in tandem-lm."""

import json
import uuid

import numpy as np
import pytest
from conftest import BIN, read_metrics, run_alone, run_job
from safetensors.numpy import save_file

VOCABULARY, END = 61, 60
CONFIG = {
    "model_type": "mistral",
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "sliding_window": 20,
    "initializer_range": 0.3,
    "max_position_embeddings": 400,
}


@pytest.fixture
def lm(tmp_path):
    """Returns a run's metrics, or with a `status` its error."""
    (tmp_path / "model.json").write_text(json.dumps(CONFIG))
    common = ("--device", "cpu", "--model", tmp_path / "model.json", "--threads", 1)
    common += ("--schedule", "constant", "--warmup", 0, "--lr", 0.003)

    def run(*flags, ranks=1, out=None, status=0):
        out = tmp_path / (out or str(uuid.uuid4()))
        command = (*common, "--out", out, *flags)
        if ranks == 1:
            outcome = run_alone(BIN / "tandem-lm", *command)
        else:
            outcome = run_job(ranks, "tandem-lm", *command)
        assert outcome.status == status, outcome.err
        return outcome.err if status else read_metrics(out)

    return run


def write_chats(folder, conversations, prompt_share=0.4):
    folder.mkdir(parents=True)
    masks = [np.arange(len(each)) >= int(prompt_share * len(each)) for each in conversations]
    arrays = {
        "tokens": np.concatenate(conversations).astype("<u2"),
        "mask": np.concatenate(masks).astype("u1"),
        "offsets": np.cumsum([0, *map(len, conversations)]),
    }
    save_file(arrays, folder / "chat_00000.safetensors")
    return folder


def uneven(count, seed=0):
    """Lengths with a long tail, as those of real conversations have."""
    chance = np.random.default_rng(seed)
    lengths = chance.lognormal(3.8, 0.8, count).astype(int).clip(2, 300)
    return [chance.integers(0, VOCABULARY, length) for length in lengths]


def even(count, length):
    return list(np.random.default_rng(length).integers(0, VOCABULARY, (count, length)))


def write_documents(folder, tokens, **description):
    folder.mkdir()
    np.save(folder / "train_00000.npy", np.asarray(tokens, "<u2"))
    description = {"tokenizer": "made up", "chat": False, "tokens": len(tokens)} | description
    (folder / "tokens.json").write_text(json.dumps(description))
    return folder


def assert_same_run(actual, expected, tolerance=2e-5):
    for key in ("loss", "grad_norm", "val_loss"):
        wanted = [line[key] for line in expected if key in line]
        assert [line[key] for line in actual if key in line] == pytest.approx(
            wanted, rel=tolerance
        ), key


def test_packed_runs_follow_one_that_takes_each_conversation_alone(lm, tmp_path):
    data = write_chats(tmp_path / "chats", uneven(60))
    flags = ("--data", data, "--global-batch", 14, "--val-fraction", 0.25, "--steps")
    alone = lm(*flags, 4, "--no-packing", "--micro-batch", 1)
    assert [line["padding"] for line in alone] == [0] * 4
    assert "val_loss" in alone[-1]
    for ranks, more in [
        (1, ("--micro-batch", 1, "--plain-layers")),
        (3, ("--recompute", 2)),
        (2, ("--micro-batch", 2, "--accumulate-by", "layer")),
    ]:
        packed = lm(*flags, 4, *more, ranks=ranks)
        assert_same_run(packed, alone)
        assert max(line["padding"] for line in packed) < 1 / 32

    padded = lm(*flags, 2, "--no-packing", out="resumed")
    assert min(line["padding"] for line in padded) > 0.4
    assert_same_run(lm(*flags, 4, out="resumed", ranks=2)[2:], alone[2:])


def test_a_rank_without_a_conversation_computes_only_padding(lm, tmp_path):
    data = write_chats(tmp_path / "chats", even(4, 25))
    flags = ("--data", data, "--global-batch", 1, "--steps", 2)
    lines = lm(*flags, ranks=2)
    assert_same_run(lines, lm(*flags))
    assert lines[0]["padding"] == pytest.approx(8 / (24 + 8))


def test_the_default_length_keeps_whole_what_the_model_is_made_for(lm, tmp_path):
    data = write_chats(tmp_path / "chats", even(1, 301) + even(3, 9))
    flags = ("--data", data, "--global-batch", 3, "--steps")
    whole = lm(*flags, 2, "--seq-len", 300)
    lm(*flags, 1, out="run")
    assert_same_run(lm(*flags, 2, "--seq-len", 300, out="run")[1:], whole[1:])

    # A run on short conversations has the length that it always had, whatever it validates on.
    short = ("--data", write_chats(tmp_path / "short", even(4, 9)), "--val-fraction", 0, "--steps")
    lm(*short, 1, "--seq-len", 128, out="old")
    assert len(lm(*short, 2, "--val-data", data, out="old")) == 2

    too_long = write_chats(tmp_path / "long", even(1, 402) + even(3, 9))
    message = lm("--data", too_long, status=1)
    assert "1 of 4 conversations" in message
    assert "--seq-len 400 to cut off their ends, or --seq-len 401 to keep" in message


def test_documents_with_boundaries_train_as_each_would_alone(lm, tmp_path):
    chance = np.random.default_rng(0)
    lengths = [5, 30, 13, 2, 46, 40, 8, 48]  # four windows of 48
    documents = [np.append(chance.integers(0, END, length - 1), END) for length in lengths]
    stream = np.concatenate([*documents, [0]])
    data = write_documents(tmp_path / "documents", stream, stop_tokens=[END])
    chats = write_chats(tmp_path / "chats", documents, prompt_share=0)
    flags = ("--seq-len", 48, "--steps", 2)
    alone = lm(*flags, "--data", chats, "--val-data", chats, "--global-batch", 8, "--no-packing")

    flags += ("--global-batch", 4)
    both = (*flags, "--data", data, "--val-data", data)
    assert_same_run(lm(*both, "--document-boundaries", ranks=3, out="run"), alone)
    assert lm(*both)[0]["grad_norm"] != pytest.approx(alone[0]["grad_norm"], rel=1e-2)
    assert "with document boundaries at token 60" in lm(*both, out="run", status=1)

    bare = write_documents(tmp_path / "bare", stream)
    flags += ("--data", bare, "--val-data", bare, "--document-boundaries")
    assert "pass its id as --end-token" in lm(*flags, status=1)
    assert_same_run(lm(*flags, "--end-token", END), alone)
    assert "outside the model's vocabulary" in lm(*flags, "--end-token", 61, status=1)
    assert "leave out --no-packing" in lm(*flags, "--no-packing", status=1)
    assert "without --document-boundaries" in lm(*both, "--end-token", END, status=1)


def test_each_source_gives_its_share_of_every_step(lm, tmp_path):
    """Padded to the longest, each short conversation is half padding."""
    short = write_chats(tmp_path / "short", even(30, 11))
    long = write_chats(tmp_path / "long", even(10, 21))
    flags = ("--global-batch", 8, "--val-fraction", 0, "--no-packing")

    def shares_of_short(*more, **options):
        return [2 * line["padding"] for line in lm(*flags, *more, **options)]

    both = ("--data", short, "--data", long)
    assert shares_of_short(*both, "--epochs", 1) == pytest.approx([0.75] * 5)
    weighted = (*both, "--data-weights", "1,3")
    # A third is rounded down, so the short source stays one sample behind.
    expected = [1 / 8, 2 / 8, 2 / 8, 2 / 8]
    assert shares_of_short(*weighted, "--steps", 3, out="run") == pytest.approx(expected[:3])
    settings = tmp_path / "run.toml"
    settings.write_text(f'data = ["{short}", "{long}"]\ndata-weights = [0.25, 0.75]\nsteps = 4\n')
    assert shares_of_short("--config", settings, out="run") == pytest.approx(expected)
    assert "mixed as" in lm(*flags, *both, "--data-weights", "1,2", out="run", status=1)

    assert "3 weight(s) for 2 --data" in lm(*both, "--data-weights", "1,2,3", status=1)
    (tmp_path / "a.txt").write_text("0123 456 789 " * 30)
    assert "a.txt' is raw text" in lm(*both, "--data", tmp_path / "a.txt", status=1)


def test_conversations_mix_with_documents_and_each_source_is_validated_on(lm, tmp_path):
    conversations = uneven(20)
    stream = np.random.default_rng(1).integers(0, VOCABULARY, 10 * 32 + 1)
    data = ("--data", write_documents(tmp_path / "documents", stream))
    data += ("--data", write_chats(tmp_path / "chats", conversations), "--data-weights", "1,1")
    flags = (*data, "--seq-len", 32, "--global-batch", 6, "--steps", 3)
    packed = lm(*flags, "--val-fraction", 0.2, ranks=2, out="run")
    assert_same_run(packed, lm(*flags, "--val-fraction", 0.2, "--no-packing"))

    def summed_loss(folder, count):
        command = ("--device", "cpu", "--model", tmp_path / "model.json", "--seq-len", 32)
        command += ("--out", tmp_path / "run", "--eval-only", "--val-data", folder)
        return count * json.loads(run_alone(BIN / "tandem-lm", *command).out)["val_loss"]

    last = conversations[-4:]
    counted = sum(max(0, min(len(each), 33) - max(1, int(0.4 * len(each)))) for each in last)
    total = summed_loss(write_chats(tmp_path / "last chats", last), counted)
    total += summed_loss(write_documents(tmp_path / "last documents", stream[-65:]), 64)
    assert packed[-1]["val_loss"] == pytest.approx(total / (counted + 64), rel=1e-5)


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 2e-5), ("bf16", 3e-2)])
def test_an_emulated_gpu_runs_packed_rows_and_empty_ones(lm, tmp_path, dtype, tolerance):
    data = write_chats(tmp_path / "chats", uneven(10))
    flags = ("--data", data, "--global-batch", 5, "--micro-batch", 1, "--steps", 2, "--lr", 0)
    expected = lm(*flags, "--no-packing")
    flags += ("--model", tmp_path / "model.json", "--out", tmp_path / "gpu", "--dtype", dtype)
    outcome = run_job(2, "tandem-lm-emulated", "--device", "cuda", *flags)
    assert outcome.status == 0, outcome.err
    assert_same_run(read_metrics(tmp_path / "gpu"), expected, tolerance)


def test_the_mfu_counts_attention_within_each_conversation(tmp_path):
    if not (BIN / "tandem-lm-emulated").exists():
        pytest.skip("built without CUDA")
    (tmp_path / "model.json").write_text(json.dumps(CONFIG | {"sliding_window": None}))

    def flops_per_token(name, lengths, seq_len):
        data = write_chats(tmp_path / name, [even(1, length)[0] for length in lengths])
        flags = ("--model", tmp_path / "model.json", "--data", data, "--val-fraction", 0)
        flags += ("--seq-len", seq_len, "--global-batch", len(lengths), "--steps", 1, "--warmup", 0)
        flags += ("--device", "cuda", "--dtype", "fp32", "--out", tmp_path / f"{name}-run")
        h200 = {"TANDEM_DOUBLES_NAME": "NVIDIA H200"}
        outcome = run_job(1, "tandem-lm-emulated", *flags, environment=h200)
        assert outcome.status == 0, outcome.err
        (line,) = read_metrics(tmp_path / f"{name}-run")
        return line["mfu"] * 67e12 / line["tokens_per_s"]

    # A conversation has one input fewer than tokens. (10² + 30²) / (10 + 30) is 25.
    full = flops_per_token("full", [26, 26], 25)
    assert flops_per_token("uneven", [11, 31], 300) == pytest.approx(full, rel=1e-4)
    assert flops_per_token("long", [101, 101], 300) > 1.2 * full
