"""launch/tokenize --chat on the layouts and formats that conversations come in, and --show."""

import json
import re

import pytest
import test_tokenize_chat
from small_tokenizer import TEMPLATE, make_tokenizer
from test_tokenize_chat import PAIR, SYSTEM, TOOLS, asked, assistant, call, rows_in, shown, user
from tokenize_runs import refusal, run_module, tokenize, write_lines

chat = test_tokenize_chat.chat


def turns(*pairs, **more):
    return [{"from": role, "value": text, **more} for role, text in pairs]


def pair_of(question, answer):
    return [user(question), assistant(answer)]


SHARED = turns(("human", "a"), ("gpt", "b"))
PREAMBLE = (
    "Below is an instruction that describes a task, paired with an input that provides further "
    "context. Write a response that appropriately completes the request.\n\n"
)
# A record, its flags, and the messages that it means.
LAYOUTS = [
    ({"id": "x_0", "conversations": SHARED}, "", PAIR),
    ({"conversation": PAIR, "turn": 1}, "", PAIR),
    ({"conversations": json.dumps(SHARED), "system": "a dog"}, "", [SYSTEM, *PAIR]),
    ({"conversations": {"from": ["human", "gpt"], "value": ["a", "b"]}}, "", PAIR),
    ({"conversations": [*turns(("system", "a dog"), weight=None), *SHARED]}, "", [SYSTEM, *PAIR]),
    (
        {"conversations": [*turns(("human", "a"), ("gpt", "b"), weight=0.0), *SHARED]},
        "",
        [user("a"), assistant("b", weight=0), *PAIR],
    ),
    ({"messages": [{"role": "Human", "content": "a"}, {"role": "bot", "content": "b"}]}, "", PAIR),
    ({"messages": [{"role": "User ", "content": "a"}, PAIR[1]]}, "", PAIR),
    ({"instruction": "a", "input": "", "output": "b"}, "", PAIR),
    ({"Instruction": "a", "Input": "c", "Output": "b"}, "", pair_of("a\n\nc", "b")),
    ({"instruction": "a", "context": "c", "response": "b"}, "", pair_of("a\n\nc", "b")),
    (
        {
            **{"instruction": "a", "input": "c", "output": "b"},
            "text": PREAMBLE + "### Instruction:\na\n\n### Input:\nc\n\n### Response:\nb",
        },
        "",
        pair_of("a\n\nc", "b"),
    ),
    (
        {"instruction": "a", "output": "b", "system": "a dog", "history": [["c", "d"]]},
        "",
        [SYSTEM, *pair_of("c", "d"), *PAIR],
    ),
    ({"system_prompt": "a dog", "question": "a", "response": "b"}, "", [SYSTEM, *PAIR]),
    ({"instruction": "a", "System": "a dog", "output": "b"}, "", [SYSTEM, *PAIR]),
    (
        {"question": "a", "options": ["c", "d"], "answer": "A"},
        "--column prompt=question --column prompt=options",
        pair_of("a\n\nc\nd", "A"),
    ),
    ({"input": "a", "output": 4}, "", pair_of("a", "4")),
    ({"prompt": [{"type": "text", "text": "a"}], "completion": "b"}, "", PAIR),
    (
        {"messages": [user(["a", {"type": "input_text", "text": "c"}]), PAIR[1]]},
        "",
        pair_of("ac", "b"),
    ),
    (
        {"q": "a", "more": "c", "r": "b", "s": "a dog"},
        "--column prompt=more --column prompt=q --column completion=r --column system=s",
        [SYSTEM, *pair_of("c\n\na", "b")],
    ),
    ({"question": "b", "answer": "a"}, "--column prompt=answer --column completion=question", PAIR),
    (
        {"talk": [{"who": "Ann", "said": "a"}, {"who": "Bo", "said": "b"}]},
        "--column messages=talk --column role=who --column content=said --role user=Ann "
        "--role assistant=Bo",
        PAIR,
    ),
    *(
        (record | {"rejected": "c"}, "--column completion=chosen --ignore rejected", PAIR)
        for record in (
            {"prompt": "a", "chosen": "b"},
            {"prompt": "a", "chosen": PAIR},
            {"conversations": SHARED[:1], "chosen": SHARED[1]},
        )
    ),
]


@pytest.mark.parametrize(("record", "flags", "messages"), LAYOUTS)
def test_other_layouts_give_the_tokens_of_their_messages(chat, record, flags, messages):
    assert chat(TEMPLATE, record, *flags.split()) == chat(TEMPLATE, messages)


@pytest.mark.parametrize(
    ("key", "value", "place"),
    [
        ("options", ["c", "d"], "prompt"),
        *((key, "c", "prompt") for key in ("A", "opd", "Option_1", "query", "Problem", "text")),
        ("Solution", "c", "completion"),
    ],
)
def test_a_short_column_is_refused_with_the_flag_that_maps_it(tmp_path, key, value, place):
    make_tokenizer(tmp_path / "model")
    path = write_lines(tmp_path / "a.jsonl", [{"instruction": "a", key: value, "output": "b"}])
    assert f"--column {place}={key}," in refusal(tmp_path, "--chat", path)


def test_the_choices_in_a_table_do_not_vanish(tmp_path):
    tokenizer = make_tokenizer(tmp_path / "model")
    (path := tmp_path / "a.csv").write_text("question,A,B,answer\nfox,1,2,A\n")
    flags = ["--chat", path, "--column=prompt=question", "--column=prompt=A"]
    assert "--column prompt=b," in refusal(tmp_path, *flags)
    (row,) = rows_in(tokenize(tmp_path, *flags, "--column=prompt=b"))
    assert shown(tokenizer, row) == asked("fox\n\n1\n\n2", "«A<end>»")


@pytest.mark.parametrize("save", ["save_to_disk", "to_parquet"])
def test_a_class_is_learnt_by_its_name(tmp_path, capsys, save):
    import datasets

    tokenizer = make_tokenizer(tmp_path / "model")
    table = datasets.Dataset.from_dict(
        {"question": ["a"] * 3, "answer": [1, 0, -1], "label": [0, 1, 0], "kto_tag": [1, 0, 1]}
    )
    classes = {"answer": ["fox", "dog"], "label": ["good", "bad"], "kto_tag": ["neg", "pos"]}
    for column, names in classes.items():
        table = table.cast_column(column, datasets.ClassLabel(names=names))
    getattr(table, save)(path := tmp_path / "saved")

    def answers(*flags):
        rows = rows_in(tokenize(tmp_path, "--chat", "--skip-refused", path, *flags))
        return [shown(tokenizer, row).split("«")[1].removesuffix("<end>»") for row in rows]

    assert answers("--ignore=label", "--ignore=kto_tag") == ["dog", "fox"]
    assert "row 3: its 'answer' is -1, which is no class" in capsys.readouterr().err
    assert answers("--ignore=label") == answers("--ignore=kto_tag") == ["dog"]
    flags = ("--column=completion=label", "--ignore=answer", "--ignore=kto_tag")
    assert answers(*flags) == ["good", "bad", "good"]


def test_sharegpts_calls_are_tool_calls(chat):
    called = json.dumps({"name": "look", "arguments": {"city": "Oslo"}})
    said = turns(("human", "a"), ("function_call", called), ("observation", "b"), ("gpt", "c"))
    assert chat(TOOLS, {"conversations": said}) == [
        asked("a", '«look {"city": "Oslo"}<end>»') + "<start>tool\nb<end><start>assistant\n«c<end>»"
    ]


def test_a_role_of_the_templates_own_stays(chat):
    rows = chat(TEMPLATE, [{"role": "human", "content": "a"}, PAIR[1]])
    assert rows == ["<start>human\na<end><start>assistant\n«b<end>»"]


def test_a_mapping_that_fits_nothing_is_refused(tmp_path):
    make_tokenizer(tmp_path / "model")
    path = write_lines(tmp_path / "a.jsonl", [{"question": "a", "answer": "b", "best": "c"}])
    message = refusal(tmp_path, "--chat", path, "--column", "completion=bets")
    assert "--column completion=bets fits no record" in message


def test_tables_take_the_layouts_and_the_mapping(tmp_path):
    tokenizer = make_tokenizer(tmp_path / "model")
    (tmp_path / "a.csv").write_text("Instruction;Input;Output\na;;007\na;c;None\n")
    (tmp_path / "b.tsv").write_text("Frage\tAntwort\na\tb\n")
    message = refusal(tmp_path, "--chat", tmp_path / "b.tsv")
    assert "columns ['frage', 'antwort']; map them with --column" in message
    flags = ("--column", "prompt=Frage", "--column", "completion=antwort")
    rows = rows_in(tokenize(tmp_path, "--chat", *sorted(tmp_path.glob("?.?sv")), *flags))
    expected = [("a", "«007<end>»"), ("a\n\nc", "«None<end>»"), ("a", "«b<end>»")]
    assert [shown(tokenizer, row) for row in rows] == [asked(*each) for each in expected]


def test_json_keeps_its_values_and_the_order_of_its_keys(tmp_path):
    tokenizer = make_tokenizer(tmp_path / "model", TOOLS)
    arguments = [
        {"a": 1, "b": "2020-01-01", "c": "5"},
        {"c": [5], "b": "2020-01-01 10:00", "a": 0.123456789012345, "d": None, "e": 2**70},
    ]
    records = [
        {"messages": [user("1"), assistant("", tool_calls=[call("f", each)])]} for each in arguments
    ]
    (tmp_path / "a.json").write_text(json.dumps(records))
    rows = rows_in(
        tokenize(
            tmp_path, "--chat", tmp_path / "a.json", write_lines(tmp_path / "b.jsonl", records)
        )
    )
    expected = [asked("1", f"«f {json.dumps(each)}<end>»") for each in arguments]
    assert [shown(tokenizer, row) for row in rows] == expected * 2


@pytest.mark.parametrize("mixed", [None, "use_json"])
def test_a_saved_data_set_gives_the_tokens_of_its_records(tmp_path, mixed):
    import datasets

    make_tokenizer(tmp_path / "model", TOOLS)
    records = [
        {"messages": [user("a"), assistant("", tool_calls=[call("f", {key: "5"})])]}
        for key in ("city", "item")
    ]
    datasets.Dataset.from_list(records, on_mixed_types=mixed).save_to_disk(tmp_path / "saved")
    path = write_lines(tmp_path / "a.jsonl", records)
    rows = rows_in(tokenize(tmp_path, "--chat", tmp_path / "saved", path))
    assert (len(rows), rows[:2]) == (4, rows[2:])


def test_refused_conversations_are_left_out_only_on_request(tmp_path, capsys):
    make_tokenizer(tmp_path / "model")
    records = [{"conversations": each} for each in (SHARED, SHARED[1:], [], SHARED)]
    path = write_lines(tmp_path / "a.jsonl", records)
    assert "--skip-refused" in refusal(tmp_path, "--chat", path)
    assert len(rows_in(tokenize(tmp_path, "--chat", "--skip-refused", path))) == 2
    assert f"2 of 4 conversations are left out, first '{path}', line 2" in capsys.readouterr().err


@pytest.mark.parametrize("marks_start", [False, True])
def test_show_marks_what_counts_and_writes_nothing(tmp_path, capsys, marks_start):
    tokenizer = make_tokenizer(tmp_path / "model", TEMPLATE, marks_start)
    messages = [user("a"), assistant("dog", weight=0), user("box"), assistant("fox")]
    path = write_lines(tmp_path / "a.jsonl", [{"messages": messages}] * 2)
    (ids, mask), _ = rows_in(tokenize(tmp_path, "--chat", path))
    write_lines(path, [{"messages": messages}, {"unread": "a"}])
    before, _ = sorted(tmp_path.rglob("*")), capsys.readouterr()
    run_module("tokenizing", "--model", tmp_path / "model", "--show", 1, path)
    heading, text = capsys.readouterr().out.split("\n", 1)
    assert heading == f"== '{path}', line 1: {len(ids)} tokens, of which {sum(mask)} count"
    plain, counted, end = re.split("[«»]", text)
    assert (plain + counted, end) == (tokenizer.decode(ids), "\n")
    assert counted.replace(" ", "") == "fox<end>"
    assert sorted(tmp_path.rglob("*")) == before
