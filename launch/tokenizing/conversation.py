"""Reads a record as a conversation, in the one spelling that chat templates take."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from tokenizing import BadInputError
from tokenizing.arrow import ClassName
from tokenizing.columns import Columns
from tokenizing.records import Record
from tokenizing.values import as_objects, decoded, says_something, without_nulls

Message = dict[str, Any]

SYSTEM_KEYS = ("system", "system_prompt", "system_message")
# Of a message. The last two are axolotl's.
WEIGHT_KEYS = ("weight", "train", "training")
READ_KEYS = frozenset({"tools", "documents", "chat_template_kwargs", "weight", *SYSTEM_KEYS})
# Preference data marks an answer that is not to be learnt with one of these under such a key.
LABEL_KEYS = ("label", "kto_tag")
BAD_LABEL = re.compile(r"false|f|no|n|bad|wrong|incorrect|rejected|undesirable|0(\.0*)?|-[\d.]+")
GOOD_LABEL = re.compile(r"true|t|yes|y|good|right|correct|chosen|desirable")


@dataclass
class Conversation:
    messages: list[Message]
    # The numbers of the messages that count.
    answers: list[int]
    # What the template gets beside the messages: tools, documents and its own settings.
    options: dict[str, Any]
    # The record's other keys, which the template does not get.
    others: dict[str, Any]


def texts_in(value: Any, with_keys: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value if with_keys else ()
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from texts_in(item, with_keys)
    elif value is not None:
        yield str(value)


def read_conversation(record: Record, columns: Columns) -> Conversation:
    stored, first, fields = columns.place(record.fields or {})
    messages = [read_message(each, columns.ignored) for each in stored]
    check_counts(fields)
    spellings = {key.lower(): key for key in fields} | {key: key for key in fields}
    read = {name: spellings[name] for name in READ_KEYS if name in spellings}
    for name in SYSTEM_KEYS:
        if name in read:
            first += add_system_text(messages, read[name], fields[read[name]])
    options = read_options({name: fields[key] for name, key in read.items()})
    for message in messages:
        if "tool_calls" in message:
            calls = as_objects(message["tool_calls"], "'tool_calls'")
            message["tool_calls"] = [read_call(call, options.get("tools", [])) for call in calls]
    answers = [n for n, message in enumerate(messages) if take_weight(message) and n >= first]
    if not answers:
        muted = any(message["role"] == "assistant" for message in messages[first:])
        cause = ": each is marked as one that does not count" if muted else ""
        raise BadInputError(f"there is no turn of the role 'assistant' to learn{cause}")
    others = {key: value for key, value in fields.items() if key not in read.values()}
    return Conversation(messages, answers, options, others)


def check_counts(fields: dict[str, Any]) -> None:
    """A table holds numbers and truth values as text, so all are compared as text."""
    for key, value in fields.items():
        name, text = key.lower(), str(value).strip().lower()
        if name in LABEL_KEYS:
            counts = not BAD_LABEL.fullmatch(text)
            # The first class is the bad one, unless its name says otherwise.
            if isinstance(value, ClassName) and value.number == 0:
                counts = bool(GOOD_LABEL.fullmatch(text))
        else:
            counts = name != "weight" or bool(re.fullmatch(r"1(\.0*)?|true", text))
        if not counts:
            kind = "" if name == "weight" else ", as in preference data for KTO"
            raise BadInputError(
                f"its '{key}' is {json.dumps(value, default=str)}{kind}, but all records count "
                f"alike; remove the record, or pass --ignore {key}"
            )


def read_message(stored: Message, ignored: Collection[str]) -> Message:
    message = {
        key: value
        for key, value in stored.items()
        if key not in ignored and (says_something(value) or (key == "content" and value == ""))
    }
    if isinstance(message.get("content"), list):
        message["content"] = "".join(map(text_of_part, message["content"]))
    role, content = message.get("role"), message.get("content")
    has_calls_alone = content is None and "tool_calls" in message
    if not isinstance(role, str) or not (isinstance(content, str) or has_calls_alone):
        raise BadInputError(
            f"a message has {list(message)}; it needs a 'role', and a text as 'content' or else "
            "'tool_calls'. For other names pass --column role=NAME and --column content=NAME"
        )
    if role != "assistant" and role.strip().lower() in ("assistant", "gpt", "model", "bot"):
        raise BadInputError(
            f"the role '{role}' would not be learnt; call it 'assistant', or pass "
            f"--role assistant={role}"
        )
    return message


def text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    said = {k: v for k, v in part.items() if says_something(v)} if isinstance(part, dict) else {}
    kind, text = said.pop("type", "unknown"), said.pop("text", "")
    if kind not in ("text", "input_text", "output_text") or not isinstance(text, str):
        raise BadInputError(f"a message has a part of the type '{kind}'; only 'text' has tokens")
    if said:
        raise BadInputError(f"a part of a message has {list(said)}; only its 'text' has tokens")
    return text


def add_system_text(messages: list[Message], key: str, text: Any) -> int:
    """Returns the number of messages added."""
    own = [message.get("content") for message in messages if message["role"] == "system"]
    if text in own:
        return 0
    if own or not isinstance(text, str):
        raise BadInputError(
            f"its '{key}' must be a text, and the only system text; remove one, or pass "
            f"--ignore {key}"
        )
    messages.insert(0, {"role": "system", "content": text})
    return 1


def read_options(fields: dict[str, Any]) -> dict[str, Any]:
    settings = decoded(fields.get("chat_template_kwargs", {}))
    if not isinstance(settings, dict):
        raise BadInputError("'chat_template_kwargs' is no object")
    options = {key: value for key, value in settings.items() if says_something(value)}
    for key in ("tools", "documents"):
        if objects := as_objects(fields.get(key, []), f"'{key}'"):
            # A file that was once a table has nulls where no JSON schema may.
            options[key] = without_nulls(objects, but=("default", "const"))
    return options


def function_of(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    function = tool_or_call.get("function")
    return function if isinstance(function, dict) else tool_or_call


def read_call(stored: dict[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    call = {key: value for key, value in stored.items() if value is not None}
    function = dict(function_of(call))
    name, arguments = function.get("name"), decoded(function.get("arguments") or {})
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise BadInputError("a tool call needs a 'name', and a JSON object as its 'arguments'")
    for tool in map(function_of, tools):
        schema = tool.get("parameters")
        if tool.get("name") == name and isinstance(schema, dict):
            # In a file that was once a table, the arguments of other tools are null.
            known = schema.get("properties", {})
            arguments = {k: v for k, v in arguments.items() if v is not None or k in known}
    return with_function(call, function | {"arguments": arguments})


def with_function(tool_or_call: dict[str, Any], function: dict[str, Any]) -> dict[str, Any]:
    is_flat = function_of(tool_or_call) is tool_or_call
    return function if is_flat else tool_or_call | {"function": function}


def take_weight(message: Message) -> bool:
    """Removes a message's weight, and says whether it is an answer that counts."""
    is_answer = message["role"] == "assistant"
    if "train_detail" in message:
        raise BadInputError(
            "a message has 'train_detail', but an answer counts whole or, with \"weight\": 0, not "
            "at all; --ignore train_detail makes all of it count"
        )
    given = {key: message.pop(key) for key in WEIGHT_KEYS if key in message}
    key, weight = next(iter(given.items()), ("weight", is_answer))
    if any(each != weight for each in given.values()):
        raise BadInputError(f"a message's {' and '.join(given)} disagree; keep one of them")
    if weight not in (0, is_answer):
        raise BadInputError(
            f"a message of the role '{message['role']}' has the weight {weight!r}; use "
            f"{'0 or 1' if is_answer else '0'}, or pass --ignore {key}"
        )
    return bool(weight)
