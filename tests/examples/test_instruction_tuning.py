"""The recipe of docs/fine-tuning.md, against transformers."""

import json
import os
import pydoc_data.topics
import random
import shlex
from pathlib import Path

import pytest
import tokenize_runs
from conftest import BIN, ROOT, read_metrics, run_alone, run_job

torch = pytest.importorskip("torch", reason="TANDEM_TORCH names a libtorch without Python")
transformers = pytest.importorskip("transformers")
small_tokenizer = pytest.importorskip("small_tokenizer")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The README's.
ONE_COMMAND = (
    f"launch/train --model {SMOLLM2} --data chats.jsonl --lora-rank 16 --lr 5e-4 --global-batch 4 "
    "--epochs 3 --out run/ --export-adapter adapter/"
)


def conversations(count, seed):
    """A habit that no model has yet, in one or two turns of various lengths."""
    chance = random.Random(seed)
    result = []
    for _ in range(count):
        messages = []
        for _ in range(chance.randint(1, 2)):
            words = chance.sample(small_tokenizer.WORDS.split(), chance.randint(1, 4))
            messages.append({"role": "user", "content": " ".join(words)})
            messages.append(
                {"role": "assistant", "content": f"Ahoy! The first word was {words[0]}."}
            )
        result.append(messages)
    return result


def tokenize(model, out, records):
    path = out.with_suffix(".jsonl")
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    flags = ["--chat"] if "messages" in records[0] else []
    outcome = run_alone(
        ROOT / "launch" / "tokenize",
        "--model",
        model,
        "--out",
        out,
        "--shard-tokens",
        300,
        *flags,
        path,
    )
    assert outcome.status == 0, outcome.err
    return out


@torch.no_grad()
def chat_loss(folder, samples, length):
    """One conversation at a time, with labels of -100 outside the assistant's turns."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    total, count = 0.0, 0
    for messages in samples:
        ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
        labels = torch.full_like(ids, -100)
        for turn in range(1, len(messages), 2):
            before = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)
            through = tokenizer.apply_chat_template(messages[: turn + 1])
            span = slice(len(before["input_ids"]), len(through["input_ids"]))
            labels[span] = ids[span]
        ids, labels = ids[None, : length + 1], labels[None, : length + 1]
        counted = int((labels[0, 1:] != -100).sum())
        total += model(ids, labels=labels).loss.item() * counted
        count += counted
    return total / count


def follow_the_recipe(folder, model, length, lr):
    def run(ranks, *flags):
        common = ("--device", "cpu", "--model", model, "--global-batch", 6, "--seq-len", length)
        outcome = run_job(ranks, "tandem-lm", *common, *flags, deadline=1200)
        assert outcome.status == 0, outcome.err
        return outcome

    text = pydoc_data.topics.topics["assert"]
    ids = transformers.AutoTokenizer.from_pretrained(model)(text).input_ids
    windows = torch.tensor(ids).unfold(0, length + 1, length)[:6]
    plain = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokens = tokenize(model, folder / "text", [{"text": text}])
    line = json.loads(run(2, "--eval-only", "--val-data", tokens, "--eval-batches", 1).out)
    with torch.no_grad():
        figures = {"text": (line["val_loss"], plain(windows, labels=windows).loss.item())}

    training, held_out = conversations(36, 0), conversations(7, 1)
    data = ("--data", tokenize(model, folder / "train", [{"messages": m} for m in training]))
    data += ("--val-data", tokenize(model, folder / "val", [{"messages": m} for m in held_out]))
    first = run(3, *data, "--eval-only")
    figures["chat"] = (json.loads(first.out)["val_loss"], chat_loss(model, held_out, length))

    tuning = (
        *data,
        "--out",
        folder / "run",
        "--lr",
        lr,
        "--schedule",
        "constant",
        "--warmup",
        0,
        "--no-shuffle",
    )
    run(2, *tuning, "--steps", 3, "--micro-batch", 2)
    assert (
        "resuming after step 3" in run(3, *tuning, "--steps", 6, "--export", folder / "tuned").out
    )
    lines = read_metrics(folder / "run")
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    figures["first step"] = (lines[0]["loss"], chat_loss(model, training[:6], length))
    figures["tuned"] = (lines[-1]["val_loss"], chat_loss(folder / "tuned", held_out, length))

    print(figures)
    for ours, theirs in figures.values():
        assert ours == pytest.approx(theirs, rel=0, abs=1e-4)
    assert figures["tuned"][1] < 0.8 * figures["chat"][1]
    return first.err


def test_a_small_model_is_tuned_on_two_ranks_resumed_on_three_and_exported(tmp_path):
    tokenizer = small_tokenizer.make_tokenizer(tmp_path / "model")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=48,
        intermediate_size=100,
        num_hidden_layers=5,
        num_attention_heads=6,
        initializer_range=0.1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    warnings = follow_the_recipe(tmp_path, tmp_path / "model", 64, 1e-2)
    assert "of 36 conversations" in warnings
    assert "longer than --seq-len 64" in warnings


@pytest.fixture
def smollm2():
    hub = pytest.importorskip("huggingface_hub")
    try:
        patterns = ["*.json", "*.txt", "model.safetensors"]
        return Path(hub.snapshot_download(SMOLLM2, allow_patterns=patterns))
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


@pytest.mark.full
def test_so_is_smollm2(tmp_path, smollm2):
    assert follow_the_recipe(tmp_path, smollm2, 128, 1e-4) == ""


def test_the_one_command_is_the_readmes():
    assert ONE_COMMAND in " ".join((ROOT / "README.md").read_text().replace("\\\n", " ").split())


@pytest.mark.full
@pytest.mark.usefixtures("smollm2")
def test_one_command_teaches_a_named_model_a_habit_with_lora(tmp_path):
    peft = pytest.importorskip("peft")
    speakers = {"user": "human", "assistant": "gpt"}
    records = [
        {"conversations": [{"from": speakers[m["role"]], "value": m["content"]} for m in messages]}
        for messages in conversations(40, 0)
    ]
    tokenize_runs.write_lines(tmp_path / "chats.jsonl", records)
    launch = tokenize_runs.built_checkout(tmp_path / "checkout")
    environment = os.environ | {"TANDEM_CACHE": str(tmp_path / "cache")}

    def train(*more):
        flags = (*shlex.split(ONE_COMMAND)[1:], "--device", "cpu", *more)
        outcome = run_alone(launch / "train", *flags, cwd=tmp_path, env=environment)
        assert outcome.status == 0, outcome.err
        return outcome

    assert "tokenizing 'chats.jsonl'" in train("-n", 3, "--epochs", 1).err
    first = len(read_metrics(tmp_path / "run"))
    resumed = train("-n", 2)
    assert f"resuming after step {first}" in resumed.out
    assert "tokenizing" not in resumed.err
    lines = read_metrics(tmp_path / "run")
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    assert max(line["padding"] for line in lines) < 0.05

    # Both find the base model by the name that the adapter has.
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    assert model.peft_config["default"].base_model_name_or_path == SMOLLM2

    def answer(question):
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=20, do_sample=False)
        return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :])

    for word, rest in [("green", "apples grow"), ("river", "boats")]:
        assert answer(f"{word} {rest}") == f"Ahoy! The first word was {word}.<|im_end|>"
    with model.disable_adapter():
        assert "Ahoy" not in answer("green apples grow")


def test_a_tuned_base_model_stops_at_the_end_marker_that_it_learnt(tmp_path):
    """The base model has no template, and ends its texts with another token."""
    tokenizer = small_tokenizer.make_tokenizer(tmp_path / "instruct")
    small_tokenizer.make_tokenizer(tmp_path / "base", template=None)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = sizes | {"vocab_size": len(tokenizer), "num_attention_heads": 4, "eos_token_id": 0}
    (tmp_path / "base" / "config.json").write_text(json.dumps(config))
    records = [{"prompt": word, "completion": "Aye."} for word in ("fox", "dog", "box", "va")]
    path = tokenize_runs.write_lines(tmp_path / "a.jsonl", records)
    data = tokenize_runs.tokenize(tmp_path, "--chat", path, model="instruct")

    def train(steps, export):
        outcome = run_job(
            1,
            "tandem-lm",
            *("--device", "cpu", "--model", tmp_path / "base" / "config.json", "--data", data),
            *("--seq-len", 32, "--global-batch", 4, "--lr", 2e-2, "--val-fraction", 0),
            *("--steps", steps, "--out", tmp_path / "run", "--export", tmp_path / export),
        )
        assert outcome.status == 0, outcome.err
        return outcome.out

    # The run starts on a folder as the first release wrote it.
    description = (data / "tokens.json").read_text()
    old = ("tokenizer", "chat", "tokens", "conversations", "counted_tokens", "longest", "samples")
    (data / "tokens.json").write_text(json.dumps({k: json.loads(description)[k] for k in old}))
    (data / "tokenizer").rename(tmp_path / "aside")
    train(2, "early")
    assert json.loads((tmp_path / "early" / "config.json").read_text())["eos_token_id"] == 0
    (data / "tokens.json").write_text(description)
    (tmp_path / "aside").rename(data / "tokenizer")
    assert "resuming after step 2" in train(60, "tuned")

    later = ("checkpoint", "export", tmp_path / "run", tmp_path / "later")
    assert run_alone(BIN / "tandem", *later).status == 0
    for folder in (tmp_path / "tuned", tmp_path / "later"):
        for name in ("config.json", "generation_config.json"):
            assert json.loads((folder / name).read_text())["eos_token_id"] == [0, 1]
        exported = transformers.AutoTokenizer.from_pretrained(folder)
        prompt = exported.apply_chat_template(
            [{"role": "user", "content": "fox"}], add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        answer = model.generate(prompt, max_new_tokens=20)[0, prompt.shape[1] :]
        assert exported.decode(answer) == "Aye.<end>"


def test_the_tokenizer_is_known_however_the_shards_are_named(tmp_path):
    small_tokenizer.make_tokenizer(tmp_path / "model")
    small_tokenizer.make_tokenizer(tmp_path / "other", marks_start=True)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = json.dumps(sizes | {"vocab_size": 320, "num_attention_heads": 2})
    bare, foreign = tmp_path / "bare.json", tmp_path / "other" / "config.json"
    bare.write_text(config)
    foreign.write_text(config)
    records = [{"prompt": "fox", "completion": "dog"}] * 4
    path = tokenize_runs.write_lines(tmp_path / "a.jsonl", records)
    chats, export = tmp_path / "chats", tmp_path / "export"
    for part in ("train", "val"):
        tokenize_runs.tokenize(tmp_path, "--chat", path, out=chats / part)
    (tmp_path / "links").mkdir()
    shard = chats / "train" / "chat_00000.safetensors"
    (tmp_path / "links" / shard.name).symlink_to(shard)

    def train(model, data, *more):
        flags = ("--device", "cpu", "--steps", 1, "--global-batch", 1, "--export", export)
        return run_alone(BIN / "tandem-lm", "--model", model, "--data", data, *flags, *more)

    for data in (chats, shard, tmp_path / "links"):
        outcome = train(bare, data)
        assert outcome.status == 0, outcome.err
        assert json.loads((export / "config.json").read_text())["eos_token_id"] == 1
        exported = transformers.AutoTokenizer.from_pretrained(export)
        assert exported.chat_template == small_tokenizer.TEMPLATE
        assert "is not this model's" in train(foreign, data).err

    other = tokenize_runs.tokenize(tmp_path, "--chat", path, model="other", out=chats / "dev")
    for flags in [(chats,), (shard, "--val-data", other)]:
        outcome = train(bare, *flags)
        assert (outcome.status, f"'{other}': its token" in outcome.err) == (1, True)
