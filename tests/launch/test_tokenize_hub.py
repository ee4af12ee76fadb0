"""Models and data sets by their names, from a hub on this host."""

import json
import os
from pathlib import Path

import pyarrow.parquet
import pytest
from conftest import run_alone
from local_hub import COMMIT, LocalHub
from small_tokenizer import make_tokenizer
from tokenize_runs import built_checkout, stream, write_lines

CARD = """---
configs:
- config_name: first
  default: true
  data_files:
  - {split: train_sft, path: first/a.json}
  - {split: validation, path: first/b.json}
  - {split: test_sft, path: first/c.json}
- config_name: nested
  field: rows
  data_files: nested/all.json
---
"""


@pytest.fixture
def hub(tmp_path):
    server = LocalHub(tmp_path / "hub")
    model = server.root / "me" / "model"
    server.tokenizer = make_tokenizer(model)
    for name in ("config.json", "model.safetensors", "pytorch_model.bin", "onnx/config.json"):
        write_lines(model / name, [{"file": name}])

    texts = server.root / "me" / "texts"
    # On the way into Arrow, these would become dates.
    write_lines(texts / "first/a.json", [{"text": f"2020-01-0{day}"} for day in range(1, 5)])
    write_lines(texts / "first/b.json", [{"text": "validation"}])
    write_lines(texts / "first/c.json", [{"text": "test"}])
    write_lines(texts / "nested/all.json", [{"rows": [{"text": "fox"}, {"text": "dog"}]}])
    (texts / "README.md").write_text(CARD)
    (chats := server.root / "me" / "chats" / "data").mkdir(parents=True)
    for split in ("train", "test"):
        turns = [{"from": "human", "value": "a"}, {"from": "gpt", "value": split}]
        table = pyarrow.Table.from_pylist([{"conversations": turns}])
        pyarrow.parquet.write_table(table, chats / f"{split}-00000-of-00001.parquet")
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def launch(tmp_path, hub):
    scripts = built_checkout(tmp_path / "checkout")
    (scripts / "mpirun").write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}
    environment |= {"TANDEM_CACHE": str(tmp_path / "cache"), "no_proxy": "127.0.0.1"}

    def run(name, *flags, status=0, **settings):
        outcome = run_alone(scripts / name, *flags, cwd=tmp_path, env=environment | settings)
        assert outcome.status == status, outcome.err
        return outcome

    return run


def test_a_model_is_fetched_without_what_is_not_needed(launch, hub):
    folder = Path(launch("download", "me/model").out.strip())
    needed = ["chat_template.jinja", "config.json", "model.safetensors", "tokenizer.json"]
    assert sorted(hub.fetched) == [*needed, "tokenizer_config.json"]
    assert (folder.name, (folder / "model.safetensors").exists()) == (COMMIT, True)
    assert "'me/absent' is no folder here" in launch("download", "me/absent", status=1).err
    assert "has no model.safetensors" in launch("download", "me/texts", status=1).err


@pytest.mark.full
def test_train_fetches_a_model_and_splits_and_then_works_offline(launch, hub):
    data = ["me/texts", "me/texts/nested", "me/texts@main:train_sft[1:3]+test_sft"]
    flags = ["--model", "me/model", *(word for each in data for word in ("--data", each))]
    words = launch("train", *flags).out.splitlines()[3:]
    assert words[:2] == flags[:2]
    first, nested, sliced = map(Path, words[3::2])
    texts = [
        hub.tokenizer.decode(stream(folder)).split("<end>")[:-1]
        for folder in (first / "train", first / "val", nested, sliced)
    ]
    days = [f"2020-01-0{day}" for day in range(1, 5)]
    assert texts == [days, ["validation"], ["fox", "dog"], [*days[1:3], "test"]]
    assert "model.safetensors" in hub.fetched

    hub.fetched.clear()
    again = launch("train", *flags, HF_HUB_OFFLINE="1")
    assert (again.out.splitlines()[3:], "tokenizing" in again.err) == (words, False)
    assert hub.fetched == []


@pytest.mark.full
def test_a_split_is_read_without_the_others_and_without_weights(launch, hub, tmp_path):
    out = launch("tokenize", "--model", "me/model", "--show", 1, "me/chats:test").out
    assert "«test<end>»" in out
    assert not [name for name in hub.fetched if "train" in name or "safetensors" in name]
    launch("tokenize", "--model", "me/model", "--chat", "--out", "tokens", "me/chats")
    assert json.loads((tmp_path / "tokens/tokens.json").read_text())["tokenizer"] == "me/model"


@pytest.mark.full
def test_the_card_names_the_classes(launch, hub):
    quiz = hub.root / "me" / "quiz"
    write_lines(quiz / "train.jsonl", [{"question": "a", "answer": 1}])
    (quiz / "README.md").write_text(
        "---\ndataset_info:\n  features:\n  - {name: question, dtype: string}\n"
        "  - {name: answer, dtype: {class_label: {names: {'0': fox, '1': dog}}}}\n---\n"
    )
    assert "«dog<end>»" in launch("tokenize", "--model", "me/model", "--show", 1, "me/quiz").out


@pytest.mark.full
@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("me/chats:dev", "has the splits ['train', 'test']; name one"),
        ("me/texts/other", "Available: ['first', 'nested']"),
        ("me/absent", "there is no file 'me/absent', nor can a data set of that name be fetched"),
    ],
)
def test_a_wrong_name_is_refused_before_the_weights_are_fetched(launch, hub, data, words):
    assert words in launch("train", "--model", "me/model", "--data", data, status=1).err
    assert "model.safetensors" not in hub.fetched
