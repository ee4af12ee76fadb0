"""What launch/train does before a job: which data it tokenizes, and its cache of tokens."""

import gzip
import json
import re
import runpy
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, run_alone, run_job
from small_tokenizer import TEMPLATE, WORDS, make_tokenizer
from test_tokenize_chat import PAIR, asked, rows_in, shown
from tokenize_runs import built_checkout, run_module, stream, write_lines

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
CONFIG = SIZES | {"vocab_size": 320, "num_attention_heads": 2}


def chats(*answers):
    return [{"instruction": "a", "output": answer} for answer in answers]


@pytest.fixture(autouse=True)
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(subprocess, "call", lambda *_, **__: 0)  # launch/setup
    monkeypatch.syspath_prepend(ROOT / "launch")
    made = make_tokenizer(tmp_path / "model")
    Path("model/config.json").write_text(json.dumps(CONFIG))
    write_lines(Path("a.jsonl"), chats("b"))
    return made


@pytest.fixture
def prepare(capsys):
    """The flags for tandem-lm. `prepare.tokenized` says whether there was work to do."""

    def run(*flags, model=("--model", "model/config.json")):
        capsys.readouterr()
        run_module("tokenizing.train", *model, *flags)
        out, err = capsys.readouterr()
        run.tokenized, run.notes = "tokenizing" in err, err
        words = out.split("\0")[:-1]
        assert words[: len(model)] == list(model)
        return words[len(model) :]

    return run


@pytest.fixture
def content(tokenizer):
    def read(folder):
        folder = Path(folder)
        if not json.loads((folder / "tokens.json").read_text())["chat"]:
            return tokenizer.decode(stream(folder))
        rows = [shown(tokenizer, row) for row in rows_in(folder)]
        return [re.fullmatch(asked("a", "«(.*)<end>»"), row)[1] for row in rows]

    return read


def test_each_raw_data_is_replaced_by_its_tokens(prepare, content):
    Path("b.txt").write_text("fox")
    Path("c.csv").write_text("id,text\n1,dog\n")
    write_lines(Path("d.jsonl"), [{"q": "a", "r": "d"}])
    np.save("e.npy", np.arange(9))
    words = prepare(
        *("--data", "a.jsonl", "--data=b.txt", "--steps", 1, "--data", "c.csv", "--data", "e.npy"),
        *("--column", "prompt=q", "--column=completion=r", "--val-data", "d.jsonl"),
    )
    a, b, c, d = words[1], words[2].removeprefix("--data="), words[6], words[-1]
    assert words == [
        *("--data", a, f"--data={b}", "--steps", "1", "--data", c, "--data", "e.npy"),
        *("--val-data", d),
    ]
    assert [*map(content, (a, b, c, d))] == [["b"], "fox<end>", "dog<end>", ["d"]]


def test_a_config_names_the_model_and_the_data_unless_flags_do(prepare, content):
    write_lines(Path("b.jsonl"), chats("c"))
    text = '\ufeffmodel = "model"\r\ndata = ["a.jsonl", "x.bin"]\r\nval_data = "b.jsonl"\r\n'
    Path("run.toml").write_bytes(text.encode())
    words = prepare(model=("--config", "run.toml"))
    assert words[::2] == ["--data", "--data", "--val-data"]
    assert (content(words[1]), words[3], content(words[5])) == (["b"], "x.bin", ["c"])
    flags = ["--data", "y.bin", "--val-data", "z.bin"]
    assert prepare(*flags, model=("--config", "run.toml")) == flags


def test_what_tandem_lm_reads_itself_is_passed_on(prepare):
    tokens = prepare("--data", "a.jsonl")[1]
    Path("raw").write_bytes(np.arange(99, dtype="<u2").tobytes())
    Path("raw.gz").write_bytes(gzip.compress(Path("raw").read_bytes()))
    Path("set").mkdir()
    for name in ("set/0.bin", "set/notes.txt", "set/prefix.idx"):
        Path(name).write_text("a")
    for data in (
        *(tokens, f"{tokens}/chat_00000.safetensors", "raw", "raw.gz", "set", "set/*.bin"),
        *("set/prefix", "s3://bucket/a.txt", "absent.jsonl", "set/absent"),
    ):
        assert prepare("--data", data) == ["--data", data]
    flags = ["--data", "a.jsonl", "--token-dtype", "u16"]
    assert prepare(*flags) == flags


def test_models_of_bytes_go_on_reading_bytes(prepare):
    shutil.copytree("model", "tiny")
    shutil.copyfile("model/config.json", "model/other.json")
    shutil.copytree("model", "bytes")
    Path("bytes/config.json").write_text(json.dumps(CONFIG | {"tandem_byte_level": True}))
    for model in ("tiny", "model/other.json", "bytes", "misspelt"):
        assert prepare("--data", "a.jsonl", model=("--model", model)) == ["--data", "a.jsonl"]


def test_the_presets_are_those_of_tandem_lm():
    presets = runpy.run_module("tokenizing.train")["PRESETS"]
    help_text = " ".join(run_job(1, "tandem-lm", "--help").out.split())
    assert f"({', '.join(presets)})" in help_text


@pytest.mark.parametrize("data", ["set", "set/*.jsonl", "set/{dev,test}.jsonl::set/t{r..s}ain*"])
def test_held_out_files_keep_their_roles(prepare, content, data):
    for name in ("train", "dev", "test"):
        write_lines(Path("set", f"{name}.jsonl"), chats(name))
    write_lines(Path("set/tsain.jsonl"), [])
    folder = Path(prepare("--data", data)[1])
    assert (content(folder / "train"), content(folder / "val")) == (["train"], ["dev"])
    words = prepare("--data", data, "--val-data", data)
    assert (content(words[1]), content(words[3])) == (["train"], ["dev"])


def test_held_out_files_alone_are_only_evaluated(prepare, content):
    write_lines(Path("set/test.jsonl"), chats("test"))
    assert content(prepare("--data", "set", "--eval-only")[1]) == ["test"]
    with pytest.raises(SystemExit, match="only files that are named as held out"):
        prepare("--data", "set")


def test_the_cache_follows_content_tokenizer_template_and_flags_but_no_path(prepare):
    first = prepare("--data", "a.jsonl")[1]
    shutil.copytree("model", "moved")
    shutil.copyfile("a.jsonl", "b.jsonl")
    assert prepare("--data", "b.jsonl", "--lr", 1, model=("--model", "moved"))[1] == first
    assert not prepare.tokenized
    folders = [first, prepare("--data", "a.jsonl", "--plain")[1]]
    for change in (
        lambda: write_lines(Path("a.jsonl"), chats("c")),
        lambda: Path("model/chat_template.jinja").write_text("!" + TEMPLATE),
        lambda: make_tokenizer(Path("model"), marks_start=True),
    ):
        change()
        folders.append(prepare("--data", "a.jsonl")[1])
    assert len(set(folders)) == 5


def test_a_large_file_is_hashed_again_once_it_changes(prepare, content, monkeypatch):
    monkeypatch.setattr("tokenizing.cache.LARGE", 0)
    prepare("--data", "a.jsonl")
    write_lines(Path("a.jsonl"), chats("dog"))
    assert content(prepare("--data", "a.jsonl")[1]) == ["dog"]


@pytest.mark.parametrize(
    ("records", "flags", "words"),
    [
        (
            [{"q": "a"}],
            [],
            r"columns \['q'\]; map them with --column .* or for documents .*--field",
        ),
        ([], [], "the input is empty"),
        ([{"chosen": "a", "rejected": "b", "text": "c"}], [], "preference data"),
        ([*chats("a"), {"text": "b"}], [], r"line 2: it has \['text'\]"),
        (
            [{"text": "a", "Response": "b"}],
            [],
            "--column prompt=text --column completion=Response .* --field text",
        ),
        ([{"text": "a", "question": "b", "answers": ["c"]}], [], r"its \['question', 'answers'\]"),
        ([{"text": "a"}, {"text": "b", "messages": PAIR}], [], r"line 2 .* its \['messages'\]"),
        (chats("a"), ["--column", "prompt=q"], "--column prompt=q fits no record"),
        (chats("a"), ["--field", "q"], "--field q fits no record"),
    ],
)
def test_bad_data_is_refused_each_time(prepare, records, flags, words):
    write_lines(Path("a.jsonl"), records)
    for _ in range(2):
        with pytest.raises(SystemExit, match=words):
            prepare("--data", "a.jsonl", *flags)


def test_flags_say_what_a_text_with_an_answer_is(prepare, content):
    write_lines(Path("a.jsonl"), [{"text": "a", "response": "b"}])
    with pytest.raises(SystemExit, match="--field text"):
        run_module("tokenizing", "--model", "model", "--show", 1, "a.jsonl")
    assert content(prepare("--data", "a.jsonl", "--field", "text")[1]) == "a<end>"
    assert content(prepare("--data", "a.jsonl", "--column", "prompt=text")[1]) == ["b"]


@pytest.mark.parametrize("record", [*chats("b"), {"text": "b"}])
def test_a_cache_hit_repeats_what_is_not_read(prepare, record):
    write_lines(Path("a.jsonl"), [record | {"level": 3}])
    for is_new in (True, False):
        prepare("--data", "a.jsonl")
        assert (prepare.tokenized, prepare.notes.count("not read: level")) == (is_new, 1)


@pytest.mark.parametrize("command", ["train", "tokenize", "download"])
def test_the_working_folder_shadows_no_library(tmp_path, command):
    scripts = built_checkout(tmp_path / "checkout")
    (scripts / "mpirun").write_text("#!/bin/sh\n")
    for name in ("datasets", "argparse", "tokenizing"):
        Path(f"{name}.py").write_text("raise SystemExit('shadowed')")
    outcome = run_alone(scripts / command, "--help", cwd=tmp_path)
    assert outcome.status == 0, outcome.err


def test_a_resume_notices_an_edit_that_the_checkpoint_does_not_sample(prepare):
    def start(second, *more):
        write_lines(Path("a.jsonl"), chats("b", second, *"b" * 200))
        return prepare("--data", "a.jsonl", "--out", "run", *more)

    def train(flags, steps):
        common = ("--model", "model/config.json", "--device", "cpu", "--global-batch", 2)
        outcome = run_job(1, "tandem-lm", *common, "--steps", steps, *flags)
        assert outcome.status == 0, outcome.err

    def is_refused(second):
        with pytest.raises(SystemExit, match=r"'a\.jsonl' gives other tokens .* --allow-changes"):
            start(second)

    start("d")  # which saves nothing
    train(start("b"), 1)
    is_refused("c")
    start("c", "--allow-changes")  # nor does this
    is_refused("c")
    shutil.rmtree("cache")
    start("b")
    train(start("c", "--allow-changes"), 2)
    start("c")
    is_refused("b")


def test_data_that_changes_while_it_is_read_is_not_kept(prepare, monkeypatch):
    monkeypatch.setattr(
        "tokenizing.writing.copy_tokenizer", lambda *_: write_lines(Path("a.jsonl"), chats("dog"))
    )
    with pytest.raises(SystemExit, match="changed while it was read"):
        prepare("--data", "a.jsonl")
    assert not any(path.is_dir() for path in Path("cache/tokens").iterdir())


def test_a_second_job_waits_for_the_first_ones_folder(monkeypatch):
    from tokenizing import cache

    waits, fills, seen = threading.Event(), [], []
    monkeypatch.setattr(cache, "note", lambda _: waits.set())

    def job():
        seen.append((cache.folder_for("key", fill) / "shard").read_text())

    second = threading.Thread(target=job)

    def fill(folder):
        fills.append(folder)
        second.start()
        assert waits.wait(60)
        (folder / "shard").write_text("whole")

    job()
    second.join()
    assert (len(fills), seen) == (1, ["whole", "whole"])


def test_a_weighted_mixture_of_raw_conversations_and_text_is_trained(prepare):
    write_lines(Path("a.jsonl"), chats(*WORDS.split()))
    Path("b.txt").write_text(WORDS * 20)
    flags = prepare("--data", "a.jsonl", "--data", "b.txt", "--data-weights", "3,1", "--steps", 2)
    common = ("--model", "model/config.json", "--device", "cpu", "--global-batch", 4)
    outcome = run_job(1, "tandem-lm", *common, "--seq-len", 32, *flags)
    assert outcome.status == 0, outcome.err


@pytest.mark.parametrize("key", ["output", "text"])
def test_a_run_resumes_on_a_cache_that_was_purged_and_made_again(prepare, key):
    for name in ("train", "val"):
        more = {"instruction": name} if key == "output" else {"id": name}
        write_lines(Path("set", f"{name}.jsonl"), [{key: WORDS, **more}] * 6)

    def train(ranks, steps):
        flags = prepare("--data", "set", "--steps", steps, "--global-batch", 2, "--seq-len", 64)
        common = ("--model", "model/config.json", "--device", "cpu", "--out", "run")
        outcome = run_job(ranks, "tandem-lm", *common, *flags)
        assert (outcome.status, prepare.tokenized) == (0, True), outcome.err
        return Path(flags[1]), outcome.out

    folder, _ = train(1, 1)
    next(folder.glob("train/*_00000.*")).unlink()
    again, out = train(2, 2)
    assert (again, "resuming after step 1" in out) == (folder, True)
    assert "val_loss" in Path("run/metrics.jsonl").read_text()
