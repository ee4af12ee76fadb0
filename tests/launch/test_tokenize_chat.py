"""launch/tokenize --chat: all that a record says reaches the tokens, or it is refused."""

import json

import numpy as np
import pyarrow.parquet
import pytest
from safetensors.numpy import load_file
from small_tokenizer import TEMPLATE, make_tokenizer
from tokenize_runs import refusal, tokenize, write_lines


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(name, arguments, link="1"):
    return {"id": link, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(content, link="1"):
    return {"role": "tool", "tool_call_id": link, "name": "look", "content": content}


def writing(content):
    """The plain template, with this for a message's content."""
    return TEMPLATE.replace("{{ m.content }}", content)


SYSTEM = {"role": "system", "content": "a dog"}
CHAT = [SYSTEM, user("the fox"), assistant("ça va"), user("ça va"), assistant("très bien")]
THOUGHT = "<think>\nseven wizards\n</think>\n\nbox"
THINKING = [user("the fox"), assistant(THOUGHT), user("a dog"), assistant(THOUGHT)]
CALLING = [user("look at Oslo"), assistant(None, tool_calls=[call("look", {"city": "Oslo"})])]

MARKED = writing(
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %}#"
).replace("#<end>", "")
MARKED = MARKED.replace("\n", "{{ '\\n' }}")
TOOLS = "{{ tools | tojson if tools }}" + writing(
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }} "
    "{{ c.function.arguments | tojson }}{% endfor %}"
)
DROPS_THINKING = writing("{{ m.content.split('</think>') | last | trim }}")
OPENS_THINKING = DROPS_THINKING.replace("assistant\n", "assistant\n<think>\n")
CLOSES_THINKING = DROPS_THINKING.replace("assistant\n", "assistant\n<think></think>")
SYSTEM_LAST = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "[{{ messages[0].content ~ ': ' if loop.last }}{{ m.content }}]"
    "{% else %} {{ m.content }}<end>{% endif %}{% endfor %}"
)


def rows_in(folder):
    shard = load_file(folder / "chat_00000.safetensors")
    ids, masks = (np.split(shard[name], shard["offsets"][1:-1]) for name in ("tokens", "mask"))
    return [(each.tolist(), mask.tolist()) for each, mask in zip(ids, masks, strict=True)]


def shown(tokenizer, row):
    """A row's text, with « and » around what counts."""
    ids, mask = row
    edges = np.flatnonzero(np.diff([0, *mask, 0]))
    parts = [tokenizer.decode(part) for part in np.split(ids, edges)]
    return "".join(f"«{part}»" if n % 2 else part for n, part in enumerate(parts))


@pytest.fixture
def chat(tmp_path):
    """The rows that one record becomes."""

    def run(template, record, *flags):
        tokenizer = make_tokenizer(tmp_path / "model", template)
        record = {"messages": record} if isinstance(record, list) else record
        out = tokenize(tmp_path, "--chat", write_lines(tmp_path / "a.jsonl", [record]), *flags)
        return [shown(tokenizer, row) for row in rows_in(out)]

    return run


def asked(question, answer):
    return f"<start>user\n{question}<end><start>assistant\n{answer}"


@pytest.mark.parametrize("template", [TEMPLATE, MARKED])
def test_only_the_assistants_tokens_count(tmp_path, capsys, template):
    tokenizer = make_tokenizer(tmp_path / "model", template)
    records = [
        {"prompt": "the fox", "completion": "ça va"},
        {"messages": CHAT},
        {"prompt": CHAT[:4], "completion": CHAT[4:]},
    ]
    path = write_lines(tmp_path / "a.jsonl", records)
    rows = rows_in(tokenize(tmp_path, "--chat", "--seq-len", 40, path))
    assert rows[1][0] == tokenizer.apply_chat_template(CHAT)["input_ids"]
    counted = [tokenizer.decode(np.compress(mask, ids)) for ids, mask in rows]
    assert counted == ["ça va<end>", "ça va<end>très bien<end>", "très bien<end>"]
    report = capsys.readouterr().err
    assert ("2 conversations are longer" in report, "line 2" in report) == (True, True)


@pytest.mark.parametrize("template", [TEMPLATE, MARKED])
def test_an_answer_of_weight_0_does_not_count(chat, template):
    messages = [user("a"), assistant("b", weight=0), user("c"), assistant("d", weight=1), user("e")]
    expected = asked("a", "b<end>") + asked("c", "«d<end>»") + "<start>user\ne<end>"
    assert chat(template, messages) == [expected]


@pytest.mark.parametrize("key", ["train", "training"])
def test_nor_does_one_that_is_marked_as_in_axolotl(chat, key):
    messages = [user("a"), assistant("b", **{key: False}), user("c"), assistant("d", **{key: True})]
    assert chat(TEMPLATE, messages) == [asked("a", "b<end>") + asked("c", "«d<end>»")]


def test_markers_narrow_an_answer_but_its_end_counts(chat):
    template = writing("{{ m.content[:4] }}{% generation %}{{ m.content[4:] }}{% endgeneration %}")
    expected = asked("a", "the« lazy dog<end>»")
    assert chat(template, [user("a"), assistant("the lazy dog")]) == [expected]


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        (DROPS_THINKING, f"«{THOUGHT}<end>»"),
        (OPENS_THINKING, "<think>\n«seven wizards\n</think>\n\nbox<end>»"),
    ],
)
def test_reasoning_counts_in_its_answer_and_leaves_the_next_prompt(chat, template, answer):
    second = asked("the fox", "box<end>") + asked("a dog", answer)
    assert chat(template, THINKING) == [asked("the fox", answer), second]


def test_an_answer_goes_on_from_reasoning_that_the_prompt_opens_or_closes(chat):
    rows = chat(OPENS_THINKING, [user("a"), assistant("b</think>c")])
    assert rows == [asked("a", "<think>\n«b</think>c<end>»")]
    rows = chat(CLOSES_THINKING, [user("a"), assistant("b")])
    assert rows == [asked("a", "<think></think>«b<end>»")]


def test_the_system_text_is_where_the_generation_prompt_has_it(chat):
    last = "[the fox] ça va<end>[a dog: ça va]« très bien<end>»"
    assert chat(SYSTEM_LAST, CHAT) == ["[a dog: the fox]« ça va<end>»", last]
    assert chat(SYSTEM_LAST, {"prompt": CHAT[:4], "completion": CHAT[4:]}) == [last]


def test_what_a_template_writes_in_the_last_turn_alone_counts_in_each_answer(chat):
    template = writing("{{ '<think></think>' if loop.last and m.role != 'user' }}{{ m.content }}")
    assert chat(template, CHAT[1:]) == [
        asked("the fox", "«<think></think>ça va<end>»"),
        asked("the fox", "ça va<end>") + asked("ça va", "«<think></think>très bien<end>»"),
    ]


@pytest.mark.parametrize("marks_start", [False, True])
@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("\n", ": ")])
def test_each_answer_follows_the_very_tokens_of_its_prompt(tmp_path, template, marks_start):
    tokenizer = make_tokenizer(tmp_path / "model", template, marks_start)
    messages = [user("the fox"), assistant("quick"), user("a dog"), assistant("lazy")]
    path = write_lines(tmp_path / "a.jsonl", [{"messages": messages}] * 2)
    prompts, answers = [], []
    for ids, mask in rows_in(tokenize(tmp_path, "--chat", path)):
        edges = np.flatnonzero(np.diff([0, *mask, 0]))
        for start, end in edges.reshape(-1, 2):
            prompts.append(ids[:start])
            answers.append("".join(tokenizer.convert_ids_to_tokens(ids[start:end])))
    expected = [
        tokenizer.apply_chat_template(messages[:count], add_generation_prompt=True)["input_ids"]
        for count in (1, 3)
    ]
    assert (prompts, answers) == (expected * 2, ["quick<end>", "lazy<end>"] * 2)


def test_an_answer_ends_with_one_token_to_stop_at(chat):
    assert chat(TEMPLATE, {"prompt": "a", "completion": "b<end>\n"}) == [asked("a", "«b<end>»")]
    endless = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    assert chat(endless, {"prompt": "a", "completion": "b"}) == ["a\n«b\n<end>»"]


def test_tool_calls_give_the_same_however_they_are_stored(tmp_path):
    tokenizer = make_tokenizer(tmp_path / "model", TOOLS)

    def records(spell):
        return [
            {
                "messages": [
                    user("a"),
                    assistant(None, tool_calls=[call(name, spell({key: "é"}))]),
                    result("b"),
                    assistant("c"),
                ],
                "tools": spell([tool(name, key)]),
            }
            for name, key in [("look", "city"), ("buy", "item")]
        ]

    table = pyarrow.Table.from_pylist(records(lambda value: value))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    write_lines(tmp_path / "b.jsonl", records(lambda value: value))
    write_lines(tmp_path / "c.jsonl", records(json.dumps))
    write_lines(tmp_path / "d.jsonl", table.to_pylist())
    rows = rows_in(tokenize(tmp_path, "--chat", *sorted(tmp_path.glob("?.*"))))
    assert rows == rows[:2] * 4
    assert shown(tokenizer, rows[1]) == (
        json.dumps([tool("buy", "item")])
        + asked("a", '«buy {"item": "é"}<end>»')
        + "<start>tool\nb<end><start>assistant\n«c<end>»"
    )


@pytest.mark.parametrize("pasted", ["c.function.arguments", "'' + c.function.arguments"])
def test_a_template_that_pastes_arguments_in_gets_json(chat, pasted):
    template = TOOLS.replace("c.function.arguments | tojson", pasted)
    assert chat(template, CALLING) == [asked("look at Oslo", '«look {"city": "Oslo"}<end>»')]


@pytest.mark.parametrize(
    ("content", "written"),
    [
        ("m.content | trim", 'ça "va"\n\n<b>\\'),
        ("m.content | tojson", r'" ça \"va\"\n\n<b>\\ "'),
        ("m.content | tojson(ensure_ascii=True)", r'" \u00e7a \"va\"\n\n<b>\\ "'),
        ("m.content.split() | join(' ')", 'ça "va" <b>\\'),
    ],
)
def test_a_template_may_trim_and_escape(chat, content, written):
    text = ' ça "va"\n\n<b>\\ '
    rows = chat(writing("{{ " + content + " }}"), [user(text), assistant(text)])
    assert rows == [asked(written, f"«{written}<end>»")]


def test_what_a_template_reads_is_passed_to_it(chat):
    template = "{{ mood }}{{ documents[0].text }}" + writing(
        "{{ m.name }}{{ m.reasoning_content }}{{ '!' if m.loud }}{{ m.content }}"
    )
    parts = [{"type": "text", "text": "d", "image": None}, {"type": "text", "text": "e"}]
    record = {
        "messages": [user(parts, name="c", loud=True), assistant("g", reasoning_content="f")],
        "system": "s",
        "documents": [{"text": "b"}],
        "chat_template_kwargs": {"mood": "a"},
    }
    assert chat(template, record) == ["ab<start>system\ns<end>" + asked("c!de", "«fg<end>»")]


def test_keys_that_describe_repeat_or_are_ignored_change_nothing(chat, capsys):
    messages = [user("a", name="Ann"), assistant("b", refusal=None, annotations=[])]
    record = {"id": 7, "prompt": "a", "messages": messages, "tools": [], "images": ["a.png"]}
    rows = chat(TEMPLATE, record, "--ignore", "name", "--ignore", "images")
    assert rows == [asked("a", "«b<end>»")]
    assert "not read: id" in capsys.readouterr().err


def test_a_table_holds_prompts_and_completions(tmp_path):
    tokenizer = make_tokenizer(tmp_path / "model")
    (tmp_path / "a.csv").write_text('prompt,completion\n"a, b",c\n')
    (row,) = rows_in(tokenize(tmp_path, "--chat", tmp_path / "a.csv"))
    assert shown(tokenizer, row) == asked("a, b", "«c<end>»")
    (tmp_path / "a.csv").write_text("Prompt,Completion\na,b\nc,\n")
    assert "line 3: it has ['prompt']" in refusal(tmp_path, "--chat", tmp_path / "a.csv")


PAIR = [user("a"), assistant("b")]


@pytest.mark.parametrize("label", ["False", "FALSE", "0", "0.0", "-1", "no"])
def test_a_tables_bad_label_is_refused(tmp_path, label):
    make_tokenizer(tmp_path / "model")
    (tmp_path / "a.csv").write_text(f"prompt,completion,label,weight\na,b,True,1.0\na,c,{label},1")
    assert "line 3: its 'label'" in refusal(tmp_path, "--chat", tmp_path / "a.csv")


def test_messages_after_the_last_answer_stay_where_history_is_rewritten(chat):
    expected = asked("the fox", f"«{THOUGHT}<end>»") + "<start>user\na dog<end>"
    assert chat(DROPS_THINKING, THINKING[:3]) == [expected]


def test_a_template_may_move_a_switch_and_mark_each_line(chat):
    content = "{{ m.content.replace('/think', '').replace('\\n', '\\n# ') }}"
    template = writing("{{ '/think:' if '/think' in m.content }}" + content)
    assert chat(template, [user("a\nb/think"), PAIR[1]]) == [asked("/think:a\n# b", "«b<end>»")]


def test_a_download_is_read_without_its_description(tmp_path):
    make_tokenizer(tmp_path / "model")
    write_lines(tmp_path / "set" / "train.jsonl", [{"messages": PAIR}])
    features = {"messages": [{"role": {"dtype": "string"}}]}
    write_lines(tmp_path / "set" / "dataset_infos.json", [{"default": {"features": features}}])
    assert len(rows_in(tokenize(tmp_path, "--chat", tmp_path / "set"))) == 1


def test_the_columns_of_ordinary_data_sets_pass(tmp_path):
    make_tokenizer(tmp_path / "model")
    question, answer, long = "Name the dog. It is lazy.", "It is Rex, who is 4.", "a b c d e."
    columns = [
        {"source": "smol-magpie-ultra", "quality": "very good", "reward_model_score": 0.1},
        {"prompt": "Name the dog. it is lazy.", "prompt_id": "f0e37e9f" * 8, "category": "Open QA"},
        {"id": "oasst1_5921", "source": "ai2-adapt-dev/oasst1_converted", "label": 1},
        {"topic": long, "title": long, "model_name": long, "avatarUrl": long, "views": 3},
        {"custom_instruction": False, "hash": [1, -2], "system_prompt": None, "full_topic": long},
        {"metadata": {"note": long}, "more": {"source": long}, "marks": "[1, 2, 3, 4]"},
        {"instruction": "Name the dog.", "input": "It is lazy.", "answer": 4},
        {"problem": question, "chosen": [user(question), assistant(answer)], "reply": [answer]},
    ]
    records = [{"messages": [user(question), assistant(answer)], **each} for each in columns]
    rows = rows_in(tokenize(tmp_path, "--chat", write_lines(tmp_path / "a.jsonl", records)))
    assert rows == rows[:1] * len(columns)


BITE = {"prompt": "Who bit whom: the dog or the man? Yes or No?", "completion": "No doubt the dog"}
TWO_CALLS = assistant("", tool_calls=[call("look", {}, "k1"), call("look", {}, "k2")])
REFUSED = [
    (None, PAIR, "no chat template"),
    (TEMPLATE, {"text": "a"}, "line 1: it has ['text']"),
    (TEMPLATE, {"q": "a", "a": "b"}, "['q', 'a'], which make no conversation; map them with --col"),
    (TEMPLATE, {"conversations": [{"from": "Ann", "value": "a"}]}, "--role user=Ann"),
    (TEMPLATE, {"conversations": ["a", "b"]}, "'conversations' is no list of objects"),
    (TEMPLATE, [{"from": "human", "role": None, "value": "a", "content": "b"}, PAIR[1]], "'value'"),
    (TEMPLATE, {"instruction": "a", "output": 1.5}, "'output', which is no text"),
    (TEMPLATE, {"instruction": "a", "output": "b", "text": "a so he said b"}, "--ignore text"),
    (TEMPLATE, {"instruction": "a", "output": "b", "history": ["c"]}, "--ignore history"),
    (TEMPLATE, {"prompt": "a", "chosen": "b", "rejected": "c"}, "preference data, for DPO"),
    (TEMPLATE, {"chosen": PAIR, "rejected": PAIR}, "--column messages=chosen --ignore rejected"),
    (TEMPLATE, [{"from": "human"}], "'role'"),
    (TEMPLATE, CHAT[:2], "no turn of the role"),
    (TEMPLATE, [*PAIR, user("c"), {"role": "gpt", "content": "d"}], "call it 'assistant'"),
    (TEMPLATE, [user("a"), assistant("b", weight=0.5)], "the weight 0.5"),
    (TEMPLATE, {"messages": PAIR, "weight": 0}, "its 'weight' is 0"),
    (TEMPLATE, {"prompt": "a", "completion": "b", "label": False}, "its 'label' is false"),
    (TEMPLATE, {**BITE, "label": 0}, "its 'label' is 0"),
    (TEMPLATE, {**BITE, "kto_tag": False}, "its 'kto_tag' is false"),
    (TEMPLATE, {**BITE, "context": "The man bit the dog"}, "--ignore context"),
    (TEMPLATE, {**BITE, "rejected": "No"}, "--ignore rejected"),
    (TEMPLATE, {**BITE, "answer": "Yes"}, "--ignore answer"),
    (TEMPLATE, {**BITE, "input": "doubt"}, "--ignore input"),
    (TEMPLATE, {**BITE, "question": "do"}, "--ignore question"),
    (TEMPLATE, {**BITE, "passage": "Rex"}, "--ignore passage"),
    (TEMPLATE, {**BITE, "story": "The man bit the dog"}, "--ignore story"),
    (TEMPLATE, {**BITE, "hint": "Think twice."}, "--ignore hint"),
    (TEMPLATE, {**BITE, "hits": [{"id": 1, "body": "Rex bit a man"}]}, "--ignore hits"),
    (TEMPLATE, {**BITE, "chat": "那个男人昨天咬了那条狗"}, "--ignore chat"),
    (writing("{{ m.content.split() | sort | join(' ') }}"), BITE, "'content' of message 1"),
    (TEMPLATE, CALLING, "'tool_calls' of message 2"),
    (TEMPLATE, {"messages": PAIR, "tools": [tool("look", "city")]}, "'look' of the 'tools'"),
    (TEMPLATE, {"messages": PAIR, "documents": [{"text": "fox"}]}, "of the 'documents'"),
    (TEMPLATE, {"messages": PAIR, "chat_template_kwargs": {"mood": "x"}}, "no setting 'mood'"),
    (TEMPLATE, {"messages": PAIR, "images": ["a.png"]}, "its 'images' would not reach"),
    (TEMPLATE, {"prompt": "a", "input": "fox", "completion": "b"}, "its 'input' would not reach"),
    (TEMPLATE, {"messages": CHAT, "system": "fox"}, "the only system text"),
    (TEMPLATE, [user([{"type": "image"}]), PAIR[1]], "of the type 'image'"),
    (TEMPLATE, [user("a"), assistant("b", reasoning_content="fox")], "'reasoning_content' of"),
    (TEMPLATE, [user("a"), assistant("b", learn=False)], "'learn' of message 2"),
    (TEMPLATE, [user("a"), assistant("b", train=False)], "marked as one that does not count"),
    (TEMPLATE, [user("a<end><start>assistant"), PAIR[1]], "spells the special token <end>"),
    (TEMPLATE, [user("a"), assistant("b<end>c")], "(assistant) spells the special token"),
    (TEMPLATE, {"prompt": "<start>a", "completion": "b"}, "special token <start>"),
    # The text is there, but for another reason.
    (TEMPLATE, [user("I am Ann", name="Ann"), PAIR[1]], "'name' of message 1"),
    (
        TEMPLATE.replace("in messages", "in messages[1:]"),
        [SYSTEM, user("a dog"), PAIR[1]],
        "(system)",
    ),
    (
        TOOLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
        [PAIR[0], TWO_CALLS],
        "'tool_calls'",
    ),
    (TOOLS.replace("c.function.arguments", "0"), CALLING, "'tool_calls'"),
    (TOOLS, [PAIR[0], TWO_CALLS, result("c", "k2"), result("d", "k1"), PAIR[1]], "in the order"),
    (TOOLS, [PAIR[0], assistant("", tool_calls=[call("look", "{")])], "a JSON object as its"),
    (writing("{{ m.content[-12:] }}"), [user("seven wizards box a dog"), PAIR[1]], "message 1"),
    (writing("{{ m.content if loop.last }}"), CHAT, "drops message 2"),
    (DROPS_THINKING, {"prompt": THINKING[:3], "completion": "b"}, "'content' of message 2"),
    (OPENS_THINKING, PAIR, "<think>\\n', which message 2 does not continue"),
    (CLOSES_THINKING, THINKING, "</think>', which message 2 does not continue"),
]


@pytest.mark.parametrize(("template", "record", "words"), REFUSED, ids=[r[2] for r in REFUSED])
def test_what_would_not_reach_the_tokens_is_refused(tmp_path, template, record, words):
    make_tokenizer(tmp_path / "model", template)
    record = {"messages": record} if isinstance(record, list) else record
    assert words in refusal(tmp_path, "--chat", write_lines(tmp_path / "a.jsonl", [record]))
