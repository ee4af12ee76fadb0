"""Finds what a chat template makes of each answer, and of the prompt before it."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from tokenizing import BadInputError
from tokenizing.conversation import Conversation, Message, function_of, with_function
from tokenizing.matching import after_start, is_written

# Placeholders for text, which no template changes and no record holds.
ANCHOR, SLOT = "zq0anchor0qz", "zq0slot0qz"
MARKER = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


@dataclass
class Turn:
    # What the model sees at inference, and what it should then write.
    prompt: str
    answer: str
    # The ranges of both together that the template marks to count, if it marks any.
    marked: list[tuple[int, int]] | None = None


class Template:
    def __init__(self, source: str, token_names: dict[str, str], example: Conversation) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        # Unlike apply_chat_template, which calls it, it gives the marked ranges of the text.
        self.render_jinja: Any = render_jinja_template
        self.source = source
        self.token_names = token_names
        self.has_markers = bool(MARKER.search(source))
        self.takes_text_arguments = self.needs_content = False
        self.find_spelling_of_calls(example)

        question = {"role": "user", "content": ANCHOR}
        exchange = [question, {"role": "assistant", "content": SLOT}]
        example = replace(example, options={"tools": example.options.get("tools")})
        self.after_answer = self.try_render(example, exchange).partition(SLOT)[2]
        self.around_turns = self.try_render(example, [*exchange, question])

    def find_spelling_of_calls(self, example: Conversation) -> None:
        """Some templates paste arguments in as they are, and some need a content beside calls."""
        function = {"name": "f", "arguments": {"key": SLOT}}
        call = {"id": "abcdefghi", "type": "function", "function": function}
        messages: list[Message] = [
            {"role": "user", "content": ANCHOR},
            {"role": "assistant", "tool_calls": [call]},
        ]
        for spelling in ((False, False), (False, True), (True, False), (True, True)):
            self.takes_text_arguments, self.needs_content = spelling
            text = self.try_render(example, messages)
            if SLOT in text and str(function["arguments"]) not in text:
                return
        self.takes_text_arguments, self.needs_content = False, True

    def spell(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        if self.takes_text_arguments:
            message = message | {"tool_calls": [*map(with_text_arguments, message["tool_calls"])]}
        return {"content": ""} | message if self.needs_content else message

    def render_marked(
        self, conversation: Conversation, messages: list[Message], **how: bool
    ) -> tuple[str, list[tuple[int, int]] | None]:
        try:
            texts, ranges = self.render_jinja(
                conversations=[[*map(self.spell, messages)]],
                chat_template=self.source,
                **how,
                **self.token_names | conversation.options,
            )
        except Exception as error:  # a template may raise anything
            raise BadInputError(f"the chat template fails on it: {error}") from error
        return texts[0], ranges[0] if ranges else None

    def render(self, conversation: Conversation, messages: list[Message]) -> str:
        return self.render_marked(conversation, messages)[0]

    def prompt(self, conversation: Conversation, messages: list[Message]) -> str:
        return self.render_marked(conversation, messages, add_generation_prompt=True)[0]

    def try_render(self, conversation: Conversation, messages: list[Message]) -> str:
        try:
            return self.render(conversation, messages)
        except BadInputError:
            return ""

    def turn(self, conversation: Conversation, number: int) -> Turn:
        messages = conversation.messages
        if number == 0:
            raise BadInputError(
                "it starts with the assistant, whose answer then has no prompt; put a user or "
                "system message first, or give that one the 'weight' 0"
            )
        prompt = self.prompt(conversation, messages[:number])
        text, marked = self.render_marked(
            conversation, messages[: number + 1], return_assistant_tokens_mask=self.has_markers
        )
        answer = text[len(prompt) :]
        if text.startswith(prompt) and is_written(messages[number].get("content", ""), answer):
            return Turn(prompt, answer, marked)
        return Turn(prompt, self.answer_apart(conversation, number))

    def rest(self, conversation: Conversation) -> str:
        """The text of the messages after the last answer, whatever becomes of those before."""
        messages, first = list(conversation.messages), conversation.answers[-1] + 1
        messages[first] = messages[first] | {"content": ANCHOR + messages[first].get("content", "")}
        text = self.render(conversation, messages)
        start = max(text.find(ANCHOR), 0)
        if (end := text.rfind(self.after_answer, 0, start)) >= 0:
            start = end + len(self.after_answer)
        return text[start:].replace(ANCHOR, "")

    def answer_apart(self, conversation: Conversation, number: int) -> str:
        """For templates that rewrite the prompt once it is answered, or drop part of an answer."""
        *history, last, message = conversation.messages[: number + 1]
        history.append(last | {"content": last.get("content", "") + ANCHOR})

        def after_history(text: str) -> str:
            if ANCHOR not in text:
                raise BadInputError(f"the chat template drops message {number}; use another")
            return text.rpartition(ANCHOR)[2]

        def turn_of(answer: Message) -> str:
            return after_history(self.render(conversation, [*history, answer]))

        content = message.get("content", "")
        opening = after_history(self.prompt(conversation, history))
        turns = [turn_of(message), turn_of(message | {"content": SLOT}).replace(SLOT, content)]
        answers = [after_start(turn, opening) for turn in turns]
        # A generation prompt may open or close the reasoning, where a finished turn does neither.
        header = turn_of({"role": "assistant", "content": SLOT}).partition(SLOT)[0]
        tag = re.search(r"<(/?)(\w+)>\s*$", opening)
        is_beyond_header = bool(after_start(opening, header))
        if is_beyond_header and tag:
            answers += [after_start(turn, header) for turn in turns]
        for answer in answers:
            if answer is None or not is_written(content, answer):
                continue
            if not tag or not (tag[1] or is_beyond_header):
                return answer
            if (f"</{tag[2]}>" in answer) != bool(tag[1]):
                return answer
        if not any(is_written(content, turn) for turn in turns):
            raise BadInputError(
                f"the chat template drops the 'content' of message {number + 1}; use another"
            )
        raise BadInputError(
            f"the generation prompt ends in {opening[-40:]!r}, which message {number + 1} does not "
            "continue. If one of them has reasoning and the other none, change the answer, or set "
            "the template's switch for it in 'chat_template_kwargs'"
        )


def with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    text = json.dumps(function["arguments"], ensure_ascii=False)
    return with_function(call, function | {"arguments": text})
