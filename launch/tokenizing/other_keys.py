"""Refuses a record whose other keys say something that its messages, or its text, do not."""

import re
from collections.abc import Iterator
from typing import Any

from tokenizing import BadInputError
from tokenizing.arrow import ClassName
from tokenizing.columns import USUAL_COLUMNS, Columns
from tokenizing.conversation import READ_KEYS, Conversation, texts_in
from tokenizing.records import Record
from tokenizing.values import decoded, says_something


def with_plurals(*names: str) -> set[str]:
    return {*names, *(name + "s" for name in names)}


# What data sets call the parts of a conversation. These count however short they are.
CHOICE_KEYS = {"choices", "options", "endings", "candidates", *"abcdefgh"} | {
    word + gap + mark
    for word in ("op", "option", "choice", "ending", "answer")
    for gap in ("", "_", " ")
    for mark in "abcdefghij0123456789"
}
PROMPT_KEYS = with_plurals(*USUAL_COLUMNS["prompt"], "context", "passage") | CHOICE_KEYS
ANSWER_KEYS = with_plurals(*USUAL_COLUMNS["completion"], "chosen", "target")
HISTORY_KEYS = {*USUAL_COLUMNS["messages"], "history", "reasoning", "reasoning_content", "thinking"}
CALL_KEYS = {"functions", "tool_calls"}
# No text of a message stands for one of these.
UNREPEATABLE_KEYS = {"rejected", "enable_thinking"} | {
    medium + plural for medium in ("image", "audio", "video") for plural in ("", "s")
}
TURN_KEYS = PROMPT_KEYS | ANSWER_KEYS | HISTORY_KEYS | CALL_KEYS
CONTENT_KEYS = TURN_KEYS | UNREPEATABLE_KEYS | READ_KEYS | {"text"}
# Beside a "text", these may be what is to be learnt from it.
REPLY_KEYS = ANSWER_KEYS | {"summary", "translation"}
# A key that ends in one of these words describes the record, in however many words.
METADATA_KEY = re.compile(
    r"(?:^|[\W_]|(?<=[a-z])(?=[A-Z]))(?i:(sub)*(id|source|dataset|url|path|file|filename|licen[cs]e"
    r"|author|name|title|model|language|category|categories|topic|subject|domain|type|tag|keyword"
    r"|score|date|time|timestamp|at|meta|metadata)s?)$"
)
# Thai, Lao, Japanese and Chinese have no spaces. Three of their letters count as a word.
UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]")
SENTENCE_ENDS = tuple(".!?\u3002\uff01\uff1f")
# What stands around the messages in a column that has them as one prompt, as Alpaca's "text" does.
FRAMING = re.compile(
    r"\s|Below is an instruction that describes a task[^#]{0,150}?completes the request\."
    r"|<[^<>\s]+>|\[/?INST\]|(### ?)?(?i:system|instruction|input|response|user|human|assistant):?"
)
WORD = re.compile(r"[A-Za-z0-9]+|\S")


def check_other_keys(conversation: Conversation) -> None:
    for key, value in conversation.others.items():
        if not says_nothing_new(key, value, conversation):
            place = "completion" if key.lower() in ANSWER_KEYS else "prompt"
            raise BadInputError(
                f"its '{key}' would not reach the tokens; put it into the messages, name each "
                f"column of the {place} as in --column {place}={key}, or pass --ignore {key}"
            )


def check_document(record: Record, columns: Columns) -> set[str]:
    """For a record that was only guessed to be one. Returns its keys that are not read."""
    fields = columns.present(record.fields or {})
    others = [key for key, value in fields.items() if key != "text" and says_something(value)]
    known = TURN_KEYS | REPLY_KEYS | {name.lower() for name in columns.keys()}  # noqa: SIM118
    if "text" in fields and (lost := [key for key in others if key.lower() in known]):
        reply = next((key for key in lost if key.lower() in REPLY_KEYS), "NAME")
        raise BadInputError(
            f"{record.place} would be read as a document, without its {lost}. For conversations "
            f"pass --chat, with --column prompt=text --column completion={reply} if the text is "
            "the prompt; to learn the text alone, pass --field text"
        )
    return set(others)


def says_nothing_new(key: str, value: Any, conversation: Conversation) -> bool:
    """Data sets often keep the columns from which they made the messages."""
    messages, answers, name = conversation.messages, conversation.answers, key.lower()
    if name in UNREPEATABLE_KEYS:
        return False
    if isinstance(value := nested(value), list) and all(each in messages for each in value):
        return True
    if name == "text" and isinstance(value, str) and is_rendering(value, conversation):
        return True
    places: list[Any] = [
        {field: said for field, said in message.items() if field != "role"}
        for number, message in enumerate(messages)
        if name not in (PROMPT_KEYS if number in answers else ANSWER_KEYS)
    ]
    if name not in ANSWER_KEYS:
        places.append(conversation.options)
    texts = texts_in(value) if name in CONTENT_KEYS else prose_in({key: value})
    return all(any(repeats(text, said) for said in texts_in(places)) for text in texts)


def is_rendering(text: str, conversation: Conversation) -> bool:
    """Whether it has nothing but the messages, in their order, and what frames them."""
    # A prompt may have been joined from several columns.
    said = "\n\n".join(message.get("content", "") for message in conversation.messages)
    place = 0
    for part in filter(None, map(str.strip, said.split("\n\n"))):
        while not text.startswith(part, place):
            if not (frame := FRAMING.match(text, place)):
                return False
            place = frame.end()
        place += len(part)
    return not FRAMING.sub("", text[place:])


def nested(value: Any) -> Any:
    is_json = isinstance(value, str) and value.startswith(("[", "{"))
    return decoded(value) if is_json else value


def prose_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if not METADATA_KEY.search(str(key))]
    if isinstance(value, list):
        for item in value:
            yield from prose_in(nested(item))
    elif isinstance(value, str) and not isinstance(value, ClassName):
        words = len(value.split()) + len(UNSPACED.findall(value)) // 3
        if words >= (2 if value.rstrip().endswith(SENTENCE_ENDS) else 4):
            yield value


def repeats(text: str, said: str) -> bool:
    """Whether it is a run of the very words; or all of them, where only the capitals differ."""
    if text.lower().split() == said.lower().split():
        return True
    part, whole = (" ".join(["", *WORD.findall(each), ""]) for each in (text, said))
    return part in whole
