"""launch/tokenize on documents, files and folders, against the tokenizer itself."""

import bz2
import gzip
import json
import lzma
import random

import numpy as np
import pyarrow.parquet
import pytest
from small_tokenizer import WORDS, make_tokenizer
from tokenize_runs import refusal, stream, tokenize, write_lines

TEXTS = ["the fox", "ça va\ntrès bien", 'a "lazy" dog']


@pytest.mark.parametrize("marks_start", [False, True])
def test_a_long_text_gives_the_tokens_of_the_whole(tmp_path, marks_start):
    tokenizer = make_tokenizer(tmp_path / "model", marks_start=marks_start)
    text = " ".join(random.Random(0).choices([*WORDS.split(), "\n", " "], k=150_000))
    (tmp_path / "long.txt").write_text(text)
    out = tokenize(tmp_path, tmp_path / "long.txt", "--shard-tokens", 100_000)
    assert stream(out) == [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    assert np.load(out / "train_00001.npy").dtype == "<u2"


def test_records_give_the_same_however_they_are_stored(tmp_path):
    tokenizer = make_tokenizer(tmp_path / "model", marks_start=True)
    tokenizer.add_tokens([f"<{i}>" for i in range(66_000)])
    tokenizer.save_pretrained(tmp_path / "model")
    texts = [*TEXTS, "<65999>"]
    expected = [token for text in texts for token in [*tokenizer(text).input_ids, 1]]
    assert max(expected) > 65_535
    records = [{"body": text} for text in texts]
    plain = write_lines(tmp_path / "a.jsonl", records).read_text()
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(plain.encode()))
    (tmp_path / "c.jsonl").write_bytes(("\ufeff" + plain.replace("\n", "\r\n\r\n")).encode())
    (tmp_path / "d.jsonl").write_text(plain, encoding="utf-16")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "e.data")
    assert (
        stream(tokenize(tmp_path, *sorted(tmp_path.glob("?.*")), "--field", "body")) == expected * 5
    )


def test_a_downloaded_folder_gives_its_training_records(tmp_path, capsys):
    tokenizer = make_tokenizer(tmp_path / "model")
    (tmp_path / "set" / "data").mkdir(parents=True)
    (tmp_path / "set" / "README.md").write_text("a card")
    for name in ("train", "test"):
        write_lines(tmp_path / "set" / "data" / f"{name}-00.jsonl", [{"text": name}])
    assert tokenizer.decode(stream(tokenize(tmp_path, tmp_path / "set"))) == "train<end>"
    assert "left out: README.md, data/test-00.jsonl" in capsys.readouterr().err


def test_tandem_lm_refuses_the_tokens_of_another_tokenizer(tmp_path, job):
    make_tokenizer(tmp_path / "model")
    make_tokenizer(tmp_path / "other", marks_start=True)
    config = tmp_path / "other" / "config.json"
    sizes = ("vocab_size", "hidden_size", "intermediate_size")
    config.write_text(
        json.dumps(dict.fromkeys(sizes, 400) | {"num_hidden_layers": 1, "num_attention_heads": 4})
    )
    tokens = tokenize(tmp_path, write_lines(tmp_path / "a.jsonl", [{"text": WORDS}] * 20))
    outcome = job(1, "tandem-lm", "--model", config, "--data", tokens, "--steps", 1)
    assert (outcome.status, "is not this model's" in outcome.err) == (1, True)


def test_a_document_that_has_its_start_or_end_token_gets_no_second(tmp_path):
    tokenizer = make_tokenizer(tmp_path / "model", marks_start=True)
    texts = ["<start> the fox<end>", "<start> the fox", "the fox<end>\n"]
    write_lines(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    (tmp_path / "b.txt").write_text("<start> the fox<end>\n")
    tokens = stream(tokenize(tmp_path, tmp_path / "a.jsonl", tmp_path / "b.txt"))
    assert tokens == [*tokenizer("the fox").input_ids, tokenizer.eos_token_id] * 4


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


CSV = 'id,text\n1,"the fox, a dog"\n2,"ça ""va""\ntrès bien"\n'
LINES = '{"text": "the fox, a dog"}\n{"text": "ça \\"va\\"\\ntrès bien"}\n'
ARRAY = json.dumps([*map(json.loads, LINES.splitlines())], indent=1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV.encode()),
        ("a.csv", CSV.replace(',"', ', "').replace("id,text", "ID, Text").encode()),
        ("a.CSV.gz", gzip.compress(CSV.encode())),
        ("a.csv", ("\ufeff" + CSV + ",\n\n").replace("\n", "\r\n").encode()),
        ("a.csv", ("sep=;\n" + CSV.replace(',"', ';"').replace(",t", ";t")).encode()),
        ("a.csv", 'text\n"the fox, a dog"\n"ça ""va""\ntrès bien"'.encode()),
        ("a.tsv", 'text\tid\nthe fox, a dog\t1\n"ça ""va""\ntrès bien"\t2\n'.encode()),
        ("a.txt", CSV.replace(',"', '\t"').replace(",t", "\tt").encode("utf-16")),
        ("a.tsv", '"text"\nthe fox, a dog\n"ça ""va""\ntrès bien"'.encode()),
        ("a.txt", LINES.encode()),
        ("a", LINES.encode()),
        ("a [1]::.csv", CSV.replace('"\n2', '",,\n2').encode()),
        ("a.csv.zst", zstd(CSV.encode("utf-16"))),
        ("a.jsonl.zst", b"".join(map(zstd, LINES.encode().splitlines(keepends=True)))),
        ("a.jsonl.xz", lzma.compress(LINES.encode())),
        ("a.jsonl.bz2", bz2.compress(LINES.encode())),
        ("a.json", ARRAY.encode()),
        ("a.txt", ARRAY.replace("\n", "\r\n").encode("utf-16")),
        ("a.json.gz", gzip.compress(b"\xef\xbb\xbf\n" + ARRAY.encode())),
        ("a.json", json.dumps([each["text"] for each in json.loads(ARRAY)]).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tables_and_json_lines_give_a_document_for_each_record(tmp_path, name, content):
    tokenizer = make_tokenizer(tmp_path / "model")
    (tmp_path / name).write_bytes(content)
    text = tokenizer.decode(stream(tokenize(tmp_path, tmp_path / name)))
    assert text == 'the fox, a dog<end>ça "va"\ntrès bien<end>'


def test_a_tables_cells_stay_text(tmp_path):
    cells = ["007", "1.50", "1e5", "True", "NA", "None", "null", "nan", "2020-01-01", " a ", "#b"]
    (tmp_path / "a.csv").write_text("text\n" + "\n".join(cells))
    (tmp_path / "b.csv").write_text("text\n007\n1.50")
    assert names_read(tmp_path, tmp_path / "a.csv", tmp_path / "b.csv") == cells + cells[:2]


def test_a_saved_data_set_gives_its_training_split_in_order(tmp_path):
    import datasets

    def split(*texts):
        return datasets.Dataset.from_dict({"text": texts})

    saved = tmp_path / "set [1]"
    splits = datasets.DatasetDict(train=split("a", "b", "c"), test=split("d"))
    splits.save_to_disk(tmp_path / "first", num_shards={"train": 2, "test": 1})
    # This leaves files of its own beside the shards.
    datasets.load_from_disk(tmp_path / "first").map(lambda row: {"text": "changed"})
    (tmp_path / "first").rename(saved)
    assert names_read(tmp_path, saved) == ["a", "b", "c"]
    assert names_read(tmp_path, saved / "test") == ["d"]
    shard = saved / "train" / "data-00001-of-00002.arrow"
    assert names_read(tmp_path, shard) == ["c"]
    shard.unlink()
    assert shard.name in refusal(tmp_path, saved)


def test_a_trainers_output_in_a_folder_is_no_data(tmp_path):
    folder = folder_of(tmp_path / "set", "a.jsonl", "run/metrics.jsonl", "run/checkpoints/lock")
    assert names_read(tmp_path, folder) == ["a.jsonl"]


def test_plain_reads_any_text_as_one_document_and_prose_is_no_table(tmp_path):
    tokenizer = make_tokenizer(tmp_path / "model")
    for name, text, flags in [("a.csv", CSV, ["--plain"]), ("a.txt", "text, and more\n[1]", [])]:
        (tmp_path / name).write_text(text)
        assert (
            tokenizer.decode(stream(tokenize(tmp_path, tmp_path / name, *flags))) == text + "<end>"
        )


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"', "line 2 is no JSON object"),
        ("a.jsonl", b'{"text": "a"}\n{"b": "b"}', "line 2 has no text in 'text', but has ['b']"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1 has half of a surrogate pair"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "line 1: an object has the key 'text' twice"),
        ("a.jsonl", b'{"text": "\xe9"}', "is not UTF-8"),
        ("a.jsonl", b"\x1f\x8b\x08 cut", "is damaged"),
        ("a.jsonl", b"PAR1 cut", "is damaged"),
        ("a.jsonl", b"\n", "the input is empty"),
        ("a.jsonl", b'{"messages": []}', "see --chat"),
        ("a.json", b'[\n {"text": "a"}\n {"text": "b"}\n]', "line 3 is no JSON"),
        ("a.json", b'[{"text": "a"}, 7]', "record 2 is neither an object nor a text"),
        ("a.json", b'[{"text": "a", "text": "b"}]', "has the key 'text' twice"),
        ("a.csv", b"id,body\n1,a", "columns ['id', 'body']; name the column of the text with"),
        ("a.csv", b"id,text\n1,a\n2", "line 3 has 1 cells"),
        ("a.csv", b'sep=,\nid,text\n1,"a\nb"\n2,"c" d\n3,e', "line 5 is no row"),
        ("a.csv", b"id,text\n1,a\n2" + b",b" * 40 + b"\n3,c", "line 3 is no row"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,a, b', "line 4 has 3 cells"),
        ("a.csv", b'id,text\n1,"a\n2,b', "line 2 is no row"),
        ("a.csv", b"text,text\na,b", "'text' twice"),
        ("a.csv", b"id,text\n1,a\nid,text\n2,b", "line 3 repeats the header"),
        ("a.tsv", b'id\ttext\n1\t"Come in\n2\tshe said"\n', "line 2 opens a quote that joins 2"),
        ("a.tsv", b'text\na\n"Come in\n\nb\nshe said"\n', "line 3 opens a quote that joins 3"),
        ("a.csv", b'id|text\n1|"Come in\n2|she said"\n', "line 2 opens a quote"),
        ("a.yaml", b"- text: a", "--plain"),
        ("a.txt", b"%PDF-1.4\n", "a PDF file"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.jsonl.zst", zstd(LINES.encode() * 9)[:-5], "is damaged"),
        ("a.txt.xz", lzma.compress(b"a")[:-5], "is damaged"),
        ("a.txt.bz2", bz2.compress(b"a")[:-5], "is damaged"),
        ("a.arrow", b"\xff\xff\xff\xff cut", "is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_no_folder(tmp_path, name, content, words):
    make_tokenizer(tmp_path / "model")
    (tmp_path / name).write_bytes(content)
    assert words in refusal(tmp_path, tmp_path / name)


def folder_of(path, *names):
    for name in names:
        write_lines(path / name, [{"text": name}])
    return path


def names_read(folder, *arguments):
    tokenizer = make_tokenizer(folder / "model")
    return tokenizer.decode(stream(tokenize(folder, *arguments))).split("<end>")[:-1]


def test_the_last_telling_word_of_a_path_holds_a_file_out(tmp_path):
    training = ["device.jsonl", "test_run/train.jsonl"]
    held_out = ["Dev.jsonl", "a_eval0.jsonl", "train/test.jsonl", "val/a.jsonl"]
    held_out += ["val/train.jsonl", "dev_set/data/train-0.jsonl"]
    assert names_read(tmp_path, folder_of(tmp_path / "set", *training, *held_out)) == training


def test_held_out_files_alone_are_read_only_by_name(tmp_path):
    folder = folder_of(tmp_path / "set", "dev.jsonl", "test.jsonl")
    assert names_read(tmp_path, folder / "dev.jsonl") == ["dev.jsonl"]
    assert "only files that are named as held out: dev.jsonl" in refusal(tmp_path, folder)


def test_a_folder_gives_all_its_records_once(tmp_path):
    folder = folder_of(tmp_path / "set", "a.jsonl", "b.JSONL", "c.json")
    (folder / "a.jsonl.gz").write_bytes(gzip.compress((folder / "a.jsonl").read_bytes()))
    for name in ("LICENSE", "logo.png", "load.py", "_SUCCESS", "a.jsonl.md5", "metadata.json"):
        (folder / name).write_text("{}")
    (folder / "d.csv").write_text("text\nd.csv\n")
    (folder / "dataset_info.json").write_text('{"features": {"text": {"dtype": "string"}}}')
    (folder / "more").symlink_to(folder_of(tmp_path / "elsewhere", "e.jsonl"))
    (folder / "more" / "back").symlink_to(folder)
    assert names_read(tmp_path, folder) == ["a.jsonl", "b.JSONL", "c.json", "d.csv", "e.jsonl"]


def test_names_that_differ_after_a_dot_are_no_copies(tmp_path):
    names = ["wiki.de.json", "wiki.en.jsonl", "wiki.jsonl.0", "wiki.jsonl.1"]
    assert names_read(tmp_path, folder_of(tmp_path / "set", *names)) == names


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.txt": b"a", "b.txt": b"b", "index.csv": b"text\nc"}, "and others (a.txt, b.txt)"),
        ({"a.jsonl": b'{"text": "a"}', "b.json": b'{"body": "b"}'}, "and others (b.json)"),
        ({"a.jsonl": b'{"text": "a"}', "a.csv": b"text\nb"}, "a.csv and a.jsonl may hold"),
        ({"a.txt": b"a", "a.txt.gz": gzip.compress(b"b")}, "a.txt and a.txt.gz may hold"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mixture_is_refused_and_its_files_can_be_named(tmp_path, files, words):
    (folder := tmp_path / "set").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    assert names_read(tmp_path, folder / next(iter(files))) == ["a"]
    message = refusal(tmp_path, folder)
    assert (words in message, "name the files to read" in message) == (True, True)


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        (["Emma.txt", "The Turing test.txt"], ["test.txt"]),
        (["eval.py", "sha1.py", "sha3.py", "train.py"], []),
        (["my train.txt"], ["my test.txt"]),
    ],
)
def test_titles_and_source_code_have_no_roles(tmp_path, training, held_out):
    (folder := tmp_path / "set").mkdir()
    for name in training + held_out:
        (folder / name).write_text(name)
    assert names_read(tmp_path, folder) == training


@pytest.mark.parametrize(
    ("pattern", "numbers", "missing"),
    [
        ("train-{:05}-of-00003.jsonl", [0, 1], 2),
        ("train-{:05}-of-00003.jsonl", [1, 3], 2),
        ("c4-{:03}.jsonl", [7, 8, 10], 9),
        ("part{}.jsonl", [1, 2, 4], 3),
        ("part_{:05}.jsonl", [0, 1, 9], 2),
        ("part_{:05}.jsonl", [2, 3, 4], 1),
        ("part-{:05}-3f2a9c1e-77b0-4c1d-c000.json", [0, 1, 3], 2),
    ],
)
def test_a_series_that_lacks_a_shard_is_refused(tmp_path, pattern, numbers, missing):
    names = [pattern.format(number) for number in numbers]
    folder = folder_of(tmp_path / "set", *names)
    make_tokenizer(tmp_path / "model")
    for inputs in ([folder], [folder / name for name in names]):
        assert f"{pattern.format(missing)}' is missing" in refusal(tmp_path, *inputs)
    assert names_read(tmp_path, folder, "--allow-missing-shards") == names


def test_dates_offsets_and_numbers_that_splits_share_are_no_gaps(tmp_path):
    names = ["000000.jsonl", "001000.jsonl", *(f"2024-03-0{day}.jsonl" for day in (1, 4, 5, 6))]
    names += ["train_00.jsonl", "train_02.jsonl"]
    assert names_read(tmp_path, folder_of(tmp_path / "set", *names, "val_01.jsonl")) == names


@pytest.mark.parametrize("first", [0, 1])
def test_some_shards_with_hashes_can_be_named(tmp_path, first):
    names = [f"s-{first + n:05}-of-00003-{end}.jsonl" for n, end in enumerate(["9f", "b2", "c7"])]
    folder = folder_of(tmp_path / "set", *names)
    assert names_read(tmp_path, *(folder / name for name in names[:2])) == names[:2]


def test_whole_series_chosen_shards_and_years_are_read(tmp_path):
    names = ["1-of-2.jsonl", "2-of-2.jsonl", "2019.jsonl", "2021.jsonl", "p0.jsonl", "p1.jsonl"]
    folder = folder_of(tmp_path / "set", *names, "p2.jsonl")
    assert names_read(tmp_path, folder) == [*names, "p2.jsonl"]
    chosen = ["p0.jsonl", "p2.jsonl", "0-of-9.jsonl"]
    folder_of(folder, chosen[-1])
    assert names_read(tmp_path, *(folder / name for name in chosen)) == chosen


@pytest.mark.parametrize(
    "flags", [("--field", "a", "--field", "text"), ("--out", "b"), ("--chat", "--field", "text")]
)
def test_no_flag_is_overridden(tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    make_tokenizer(tmp_path / "model")
    assert refusal(tmp_path, folder_of(tmp_path / "set", "a.jsonl"), *flags) == 2
    assert "keep one" in capsys.readouterr().err


def test_out_replaces_no_input_model_or_checkpoint(tmp_path):
    make_tokenizer(tmp_path / "model")
    folder = folder_of(tmp_path / "set", "a.jsonl")
    saved = folder_of(tmp_path / "step-00000001", "manifest.json", "rank-00000.safetensors")
    (tmp_path / "link").symlink_to(folder)
    for out in (folder, folder / "a.jsonl", "link", "new/../set", "model", saved, tmp_path):
        assert "not an empty folder" in refusal(tmp_path, folder, out=tmp_path / out)
    assert "inside a checkpoint" in refusal(tmp_path, folder, out=saved / "tokens")
