"""What tandem-lm trains and validates on, and what it refuses."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import BIN, read_metrics, run_alone, run_job
from safetensors.numpy import save_file

# Token folders of commit d3a99d2's launch/tokenize, and checkpoints of format 1 from runs on them.
# They are never written again.
STORED = Path(__file__).parents[1] / "runtime" / "data" / "stored"
FLAGS = (
    *("--device", "cpu", "--model", STORED / "config.json", "--global-batch", 2, "--threads", 1),
    *("--schedule", "constant", "--warmup", 0, "--lr", 0.1),
)


def lm(*flags, status=0, ranks=1):
    if ranks == 1:
        outcome = run_alone(BIN / "tandem-lm", *FLAGS, *flags)
    else:
        outcome = run_job(ranks, "tandem-lm", *FLAGS, *flags)
    assert outcome.status == status, outcome.err
    return outcome


def refusal(*flags, **options):
    return lm(*flags, status=1, **options).err


def write_tokens(path, seed, count=200):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.random.default_rng(seed).integers(0, 300, count).astype("<u2").tofile(path)
    return path


def write_chats(folder, seed, prompts=(3, 3, 3, 3)):
    """Each conversation has a prompt of that length, and an answer of two tokens."""
    folder.mkdir(parents=True, exist_ok=True)
    mask = np.array([x for length in prompts for x in [0] * length + [1, 1]], "u1")
    arrays = {
        "tokens": np.random.default_rng(seed).integers(0, 300, len(mask)).astype("<u2"),
        "mask": mask,
        "offsets": np.cumsum([0, *(length + 2 for length in prompts)]),
    }
    save_file(arrays, folder / "chat_00000.safetensors")
    return folder


def write_part(kind, folder, role, seed):
    if kind == "chats":
        return write_chats(folder / role, seed)
    if kind == "documents":
        (folder / role).mkdir(parents=True)
        np.save(
            folder / role / "train_00000.npy", np.random.default_rng(seed).integers(0, 300, 200)
        )
        return folder / role
    return write_tokens(folder / f"{role}.bin", seed)


@pytest.mark.parametrize("kind", ["tokens", "documents", "chats"])
def test_held_out_files_are_validated_on_and_trained_on_only_by_name(tmp_path, kind):
    def validated(*flags):
        return json.loads(lm("--seq-len", 8, "--eval-only", *flags).out)["val_loss"]

    dev = write_part(kind, tmp_path / "set", "dev", 1)
    write_part(kind, tmp_path / "set", "test", 2)
    folder = dev.parent
    assert "only validation or test files" in refusal("--data", folder, "--seq-len", 8)
    lm("--data", dev, "--seq-len", 8, "--steps", 1)
    expected = validated("--val-data", dev)
    assert validated("--data", folder, "--val-fraction", 0) == expected

    training = write_part(kind, folder, "train", 3)
    assert validated("--val-data", training) != expected
    assert validated("--val-data", folder) == expected
    for data in (folder, training):
        out = tmp_path / f"on {data.name}"
        flags = ("--seq-len", 8, "--steps", 1, "--out", out)
        lm("--data", data, "--val-data", folder, *flags)
        [line] = read_metrics(out)
        assert validated("--val-data", dev, "--out", out) == line["val_loss"]


def test_what_is_no_tokens_and_a_second_validation_input_are_refused(tmp_path):
    weights = np.random.default_rng(0).uniform(size=999).astype("f4")
    save_file({"w": weights}, tmp_path / "weights")
    assert "is a safetensors file" in refusal("--data", tmp_path / "weights")
    weights.tofile(tmp_path / "weights.bin")
    assert "floating-point" in refusal("--data", tmp_path / "weights.bin")
    first, second = (write_tokens(tmp_path / name, 0) for name in ("a.bin", "b.bin"))
    assert "--val-data is given twice" in refusal("--val-data", first, "--val-data", second)


def copy_stored(kind, folder, **changes):
    shutil.copytree(STORED / kind, folder)
    description = json.loads((folder / "tokens.json").read_text())
    (folder / "tokens.json").write_text(json.dumps(description | changes))
    return folder


@pytest.mark.parametrize("newer", [{}, {"shards": 2}], ids=["old", "new"])
@pytest.mark.parametrize(
    ("kind", "shard"), [("documents", "train_00001.npy"), ("chats", "chat_00001.safetensors")]
)
def test_a_token_folder_that_lacks_a_shard_is_refused_unless_that_is_allowed(
    tmp_path, kind, shard, newer
):
    data = copy_stored(kind, tmp_path / kind, **newer)
    if not newer:
        copy_stored(kind, data / "val")  # whose tokens do not make up for it
    (data / shard).unlink()
    flags = ("--data", data, "--seq-len", 24, "--steps", 1, "--val-fraction", 0)
    assert "is missing" in refusal(*flags)
    lm(*flags, "--allow-missing-shards")


def test_tokens_are_validated_only_on_those_of_their_own_tokenizer(tmp_path):
    """The model has no tokenizer, and old folders hold none."""
    ours = STORED / "documents"
    other = copy_stored("documents", tmp_path / "other", samples={"fox": 12})
    (tmp_path / "text.txt").write_text("the quick brown fox")
    flags = ("--seq-len", 4, "--steps", 1)
    assert "token 12 is not that of" in refusal("--data", ours, "--val-data", other, *flags)
    for data, val_data in [(ours, tmp_path / "text.txt"), (tmp_path / "text.txt", ours)]:
        assert "is raw text" in refusal("--data", data, "--val-data", val_data, *flags)


def test_a_file_that_was_edited_in_place_is_refused_and_one_that_moved_is_not(tmp_path):
    data = write_tokens(tmp_path / "here" / "train.bin", 0, 50_000)
    flags = ("--seq-len", 8, "--out", tmp_path / "run")
    lm("--data", data.parent, *flags, "--steps", 2, ranks=2)
    with data.open("r+b") as file:  # where no sample of the content looks
        file.seek(20_000)
        file.write(bytes(2000))
    message = refusal("--data", data.parent, *flags, "--steps", 3, ranks=2)
    assert f"'{data}' has another size or modification time" in message
    assert "--allow-changes" in message

    assert str(data) in lm("--data", data.parent, *flags, "--steps", 3, "--allow-changes").err
    assert lm("--data", os.path.relpath(data), *flags, "--steps", 4).err == ""
    moved = shutil.copyfile(data, tmp_path / "there.bin")
    assert lm("--data", moved, *flags, "--steps", 5).err == ""
    manifest = json.loads((tmp_path / "run/checkpoints/step-00000005/manifest.json").read_text())
    assert manifest["values"]["loader/position"] == "10"


def test_so_is_a_shard_of_conversations(tmp_path):
    data = write_chats(tmp_path / "chats", 0)
    lm("--data", data, "--steps", 1, "--out", tmp_path / "run")
    os.utime(data / "chat_00000.safetensors", (1, 1))
    message = refusal("--data", data, "--steps", 2, "--out", tmp_path / "run")
    assert "chat_00000.safetensors' has another size or modification time" in message


def test_conversations_in_which_nothing_counts_stop_the_run_at_its_start(tmp_path):
    export = tmp_path / "export"
    late = write_chats(tmp_path / "late", 0, [7, 9, 7])
    message = refusal("--data", late, "--seq-len", 6, "--export", export)
    assert "nothing counts in the 3 conversation(s)" in message
    assert "to 10 for the longest" in message
    assert not export.exists()


def test_a_validation_part_in_which_nothing_counts_gets_remedies_that_work(tmp_path):
    flags = ("--data", write_chats(tmp_path, 0, [3] * 97 + [9] * 3), "--steps", 1, "--seq-len")
    message = refusal(*flags, 6)
    assert "nothing counts in the last 1" in message
    assert "to 10 for the longest" in message
    lm(*flags, 10)
    for fraction in (0.04, 0):
        assert f"(--val-fraction {fraction})" in message
        lm(*flags, 6, "--val-fraction", fraction)


def test_conversations_are_cut_only_to_a_length_that_was_chosen(tmp_path):
    flags = ("--data", write_chats(tmp_path, 0, [3, 128, 3]), "--steps", 1)
    assert lm(*flags).err == ""
    assert "1 of 3 conversations" in lm(*flags, "--seq-len", 128).err


@pytest.mark.parametrize(
    ("kind", "length", "losses", "val_loss"),
    [
        ("documents", 4, [5.7989135, 5.6603742, 5.6171837, 5.6188927], 5.7455195),
        ("chats", 48, [5.5413530, 5.2043495, 5.0988189, 4.6758379], 5.5730893),
    ],
)
def test_a_stored_token_folder_opens_whole_and_its_run_resumes(
    tmp_path, kind, length, losses, val_loss
):
    shutil.copytree(STORED / f"{kind}-checkpoints", tmp_path / "checkpoints")
    outcome = lm("--data", STORED / kind, "--seq-len", length, "--steps", 7, "--out", tmp_path)
    assert outcome.err == ""
    # What the run that wrote it did next. With the first three, these steps take every sample.
    lines = read_metrics(tmp_path)
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-5)
    assert lines[-1]["val_loss"] == pytest.approx(val_loss, rel=1e-5)


def test_outputs_inside_a_folder_of_text_are_not_read_as_text(tmp_path):
    (tmp_path / "a.txt").write_text("Some text to train on. " * 20)
    data = ("--model", "tiny", "--data", tmp_path, "--seq-len", 8, "--val-fraction", 0)
    program = (BIN / "tandem-lm", "--device", "cpu", "--threads", 1, "--global-batch", 2, *data)
    outputs = ("--out", tmp_path / "run", "--export", tmp_path / "model")
    for steps in (1, 2):
        outcome = run_alone(*program, *outputs, "--steps", steps)
        assert outcome.status == 0, outcome.err
    assert "resuming after step 1" in outcome.out
    assert "is where the text is" in run_alone(*program, "--out", tmp_path).err
