"""Refuses a conversation unless all that it says is in the rendered text.

Each value is looked for in the text. Since it might stand there for another reason, the first
conversation of each shape is also rendered with a different mark in each of its fields.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tokenizing import BadInputError
from tokenizing.conversation import Conversation, Message, function_of, texts_in, with_function
from tokenizing.matching import is_written
from tokenizing.template import Template, Turn

MOST_SHAPES = 10_000
# They tie a result to its call. Most templates leave that to the order.
CALL_LINKS = ("id", "type", "index")
RESULT_LINKS = ("tool_call_id", "name")


def texts_in_schema(value: Any) -> Iterator[str]:
    """Without types and switches, for which templates have words of their own."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key == "properties" and isinstance(item, dict):
                yield from item
                yield from texts_in_schema(list(item.values()))
            elif key != "type":
                yield from texts_in_schema(item)
    elif isinstance(value, list):
        for item in value:
            yield from texts_in_schema(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def own_keys(message: Message) -> list[str]:
    is_result = message["role"] in ("tool", "ipython", "function")
    return [key for key in message if key != "role" and not (is_result and key in RESULT_LINKS)]


def texts_in_field(message: Message, key: str) -> Iterator[str]:
    if key == "tool_calls":
        for call in message[key]:
            fields = call | function_of(call)
            for name in fields.keys() - {"function", *CALL_LINKS}:
                yield from texts_in(fields[name], with_keys=True)
    elif not isinstance(message[key], int | float):  # which a template may use without writing
        yield from texts_in(message[key])


def dropped(conversation: Conversation, number: int | None, key: str) -> BadInputError:
    what = f"'{key}'"
    if number is not None:
        what += f" of message {number + 1} ({conversation.messages[number]['role']})"
    remedy = "change the record" if key in ("content", "tool_calls") else f"pass --ignore {key}"
    return BadInputError(
        f"the chat template does not write all of the {what}; use one that does, or {remedy}"
    )


class Completeness:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.shapes: set[Any] = set()

    def check(self, conversation: Conversation, turns: list[Turn], rest: str) -> None:
        """`rest` is the rendering of the messages that follow the last answer."""
        self.check_values(conversation, turns, rest)
        shape = (
            *(
                (each["role"], *each, len(each.get("tool_calls", ())), bool(each.get("content")))
                for each in conversation.messages
            ),
            *conversation.answers,
            *conversation.options,
        )
        if shape not in self.shapes:
            self.check_fields(conversation)
            if len(self.shapes) < MOST_SHAPES:
                self.shapes.add(shape)

    def check_values(self, conversation: Conversation, turns: list[Turn], rest: str) -> None:
        passed = 0
        for number, message in enumerate(conversation.messages):
            # A message must be in its own answer, or else in the prompt of the next.
            text = turns[passed].prompt if passed < len(turns) else rest
            if passed < len(turns) and number == conversation.answers[passed]:
                text = turns[passed].answer
                passed += 1
            for key in own_keys(message):
                for value in texts_in_field(message, key):
                    if not is_written(value, text):
                        raise dropped(conversation, number, key) from None
        text = turns[-1].prompt + turns[-1].answer
        self.check_options(conversation, text)
        check_links(conversation, text + rest)

    def check_options(self, conversation: Conversation, text: str) -> None:
        for key, value in conversation.options.items():
            if key in ("tools", "documents"):
                for said in texts_in_schema(value):
                    if not is_written(said, text):
                        raise BadInputError(
                            f"the chat template does not write {said[:40]!r} of the '{key}'; use "
                            f"one that does, or pass --ignore {key}"
                        )
            elif not re.search(rf"\b{re.escape(key)}\b", self.template.source):
                raise BadInputError(
                    f"the chat template has no setting '{key}'; remove it, or pass --ignore "
                    "chat_template_kwargs"
                )

    def check_fields(self, conversation: Conversation) -> None:
        marks: dict[str, tuple[int | None, str]] = {}

        def marked(text: str, number: int | None, key: str) -> str:
            mark = f"zq{len(marks)}qz"
            marks[mark] = (number, key)
            return text + mark

        def with_marks(number: int, message: Message) -> Message:
            result = dict(message)
            texts: dict[str, str] = {}  # some APIs give the reasoning under two names
            for key in own_keys(message):
                if isinstance(text := message[key], str) and text:
                    result[key] = texts[text] = texts.get(text) or marked(text, number, key)
            if "tool_calls" in message:
                calls = message["tool_calls"]
                result["tool_calls"] = [renamed(call, number, "tool_calls") for call in calls]
            return result

        def renamed(item: dict[str, Any], number: int | None, key: str) -> dict[str, Any]:
            function = function_of(item)
            if not isinstance(name := function.get("name"), str):
                return item
            return with_function(item, function | {"name": marked(name, number, key)})

        probe = replace(
            conversation,
            messages=[*itertools.starmap(with_marks, enumerate(conversation.messages))],
            options=dict(conversation.options),
        )
        if tools := probe.options.get("tools"):
            probe.options["tools"] = [renamed(tool, None, "tools") for tool in tools]
        for text in map(str.lower, self.renderings(probe)):
            for mark in re.findall(r"zq\d+qz", text):
                marks.pop(mark, None)
            if not marks:
                break
        else:
            raise dropped(conversation, *next(iter(marks.values())))
        self.check_switches(conversation)

    def renderings(self, conversation: Conversation) -> Iterator[str]:
        yield self.template.render(conversation, conversation.messages)
        for number in conversation.answers:
            yield self.template.prompt(conversation, conversation.messages[:number])
            yield self.template.render(conversation, conversation.messages[: number + 1])

    def check_switches(self, conversation: Conversation) -> None:
        """A number or a truth value in a message must make a difference."""

        def outcome(messages: list[Message]) -> Any:
            marks = self.template.has_markers
            return self.template.render_marked(
                conversation, messages, return_assistant_tokens_mask=marks
            )

        for number, message in enumerate(conversation.messages):
            for key in own_keys(message):
                if isinstance(message[key], int | float):
                    before = conversation.messages[:number]
                    changed = message | {key: not message[key]}
                    if outcome([*before, message]) == outcome([*before, changed]):
                        raise dropped(conversation, number, key)


def check_links(conversation: Conversation, text: str) -> None:
    """Results that come in another order than their calls need their ids."""
    waiting: list[Any] = []
    for number, message in enumerate(conversation.messages):
        if "tool_calls" in message:
            waiting = [call.get("id") for call in message["tool_calls"]]
        link = message.get("tool_call_id")
        if link is None or link not in waiting:
            continue
        if link == waiting[0]:
            del waiting[0]
        elif not is_written(str(link), text):
            raise BadInputError(
                f"message {number + 1} is not the result of the next call, and the chat template "
                "writes no 'tool_call_id'; put the results in the order of their calls"
            )
