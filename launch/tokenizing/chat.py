"""Turns a conversation into tokens, and marks those that the assistant says."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from tokenizing import BadInputError
from tokenizing.columns import Columns
from tokenizing.completeness import Completeness
from tokenizing.conversation import Conversation, read_conversation, texts_in
from tokenizing.documents import continued, tokenize
from tokenizing.other_keys import CONTENT_KEYS, check_other_keys
from tokenizing.records import Record
from tokenizing.template import Template, Turn


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)
    # For each, whether it counts.
    mask: list[int] = field(default_factory=list)


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class ChatEncoder:
    """Puts before each answer exactly the tokens that precede it at inference."""

    def __init__(self, tokenizer: Any, columns: Columns) -> None:
        self.tokenizer = tokenizer
        self.columns = columns
        self.by_template: dict[str, TemplateEncoder] = {}
        self.unread_keys: set[str] = set()

    def encode(self, record: Record) -> list[Sample]:
        """Gives several samples if a later prompt does not extend an earlier answer."""
        try:
            conversation = read_conversation(record, self.columns)
            check_other_keys(conversation)
            source = self.tokenizer.get_chat_template(tools=conversation.options.get("tools"))
            if source not in self.by_template:
                self.by_template[source] = TemplateEncoder(self.tokenizer, source, conversation)
            samples = self.by_template[source].encode(conversation)
        except (BadInputError, ValueError, TypeError, RecursionError) as error:
            raise BadInputError(f"{record.place}: {error}") from error
        self.unread_keys |= {key for key in conversation.others if key.lower() not in CONTENT_KEYS}
        return samples

    def stop_tokens(self) -> list[int]:
        return sorted({token for each in self.by_template.values() for token in each.stop_tokens})


class TemplateEncoder:
    def __init__(self, tokenizer: Any, source: str, example: Conversation) -> None:
        self.tokenizer = tokenizer
        self.template = Template(source, tokenizer.special_tokens_map, example)
        self.completeness = Completeness(self.template)
        self.stop_tokens: set[int] = set()
        self.last_text, self.last_ids = "", list[int]()

        added = tokenizer.added_tokens_decoder
        self.special = {n: token.content for n, token in added.items() if token.special}
        # The text after such a token has the same tokens, whatever is before it.
        self.borders = {
            n: text
            for n, text in self.special.items()
            if not (added[n].normalized or added[n].single_word)
        }
        after = tokenize(tokenizer, self.template.after_answer)
        ends = [n for n in after if n in self.special]
        ends = ends or [n for n in after if n in added and added[n].content.strip()][-1:]
        self.end_marker: int | None = ends[0] if ends else None

        special = set(self.special.values())
        self.any_special = any_of(special)
        # An answer may hold tokens such as <think> and </think>, but none that frame a turn.
        framing = {
            text
            for text in self.any_special.findall(self.template.around_turns)
            if "</" + text.lstrip("</") not in special
        }
        ending = {added[n].content for n in ends} | {tokenizer.eos_token} - {None}
        self.any_framing = any_of(framing | ending | {tokenizer.bos_token} - {None})
        self.endings = tuple(ending)

    def encode(self, conversation: Conversation) -> list[Sample]:
        self.check_special_tokens(conversation)
        turns = [self.template.turn(conversation, number) for number in conversation.answers]
        has_rest = conversation.answers[-1] + 1 < len(conversation.messages)
        rest = self.template.rest(conversation) if has_rest else ""
        self.completeness.check(conversation, turns, rest)

        samples = [Sample()]
        for turn in turns:
            prompt = self.tokens(turn.prompt)
            if not extend(samples[-1], prompt):
                samples.append(Sample(list(prompt), [0] * len(prompt)))
            self.add_answer(samples[-1], turn, prompt)
        if has_rest:
            last, whole = samples[-1], self.template.render(conversation, conversation.messages)
            if not extend(last, self.tokens(whole)):
                extend(last, last.ids + continued(self.tokenizer, "\n", rest))
        if not all(any(sample.mask[1:]) for sample in samples):
            raise BadInputError("the chat template marks none of an answer with {% generation %}")
        return samples

    def check_special_tokens(self, conversation: Conversation) -> None:
        """Also takes an end marker off an answer that has one, since the template adds its own."""
        for number, message in enumerate(conversation.messages, 1):
            is_answer = message["role"] == "assistant"
            if is_answer and (content := message.get("content", "").rstrip()).endswith(
                self.endings
            ):
                end = max(filter(content.endswith, self.endings), key=len)
                message["content"] = content.removesuffix(end)
            pattern = self.any_framing if is_answer else self.any_special
            refuse_token(pattern, message, f"message {number} ({message['role']})")
        for key in ("tools", "documents"):
            refuse_token(self.any_special, conversation.options.get(key), f"'{key}'")

    def tokens(self, text: str) -> list[int]:
        """Where `text` goes on from the last one, it encodes only what may have changed."""
        kept, start = 0, 0
        if text.startswith(self.last_text):
            for place in reversed(range(len(self.last_ids))):
                if (border := self.borders.get(self.last_ids[place])) is not None:
                    kept, start = place, self.last_text.rfind(border)
                    break
        ids: list[int] = tokenize(self.tokenizer, text[max(start, 0) :])
        if kept and (start < 0 or ids[:1] != self.last_ids[kept : kept + 1]):
            kept, ids = 0, tokenize(self.tokenizer, text)  # it was not spelled out, as with <unk>
        self.last_text, self.last_ids = text, self.last_ids[:kept] + ids
        return self.last_ids

    def add_answer(self, sample: Sample, turn: Turn, prompt: list[int]) -> None:
        both = self.tokens(turn.prompt + turn.answer)
        if both[: len(prompt)] == prompt:
            answer = both[len(prompt) :]
            mask = self.marked_tokens(turn, both)[len(prompt) :]
        else:  # a token would span the prompt's end
            answer = continued(self.tokenizer, "\n", turn.answer)
            mask = [int(any(self.marked_tokens(turn, both)[len(prompt) - 1 :]))] * len(answer)
        if any(mask) or not answer:
            self.count_end(answer, mask)
        sample.ids += answer
        sample.mask += mask

    def marked_tokens(self, turn: Turn, ids: list[int]) -> list[int]:
        if turn.marked is None:
            return [1] * len(ids)
        text, mask = turn.prompt + turn.answer, [0] * len(ids)
        for start, end in turn.marked:
            if end <= len(turn.prompt):
                continue
            first, last = 0, len(ids)
            if start > len(turn.prompt):
                before = self.tokens(text[:start])
                first = len(before) - (before != ids[: len(before)])  # a token may span the start
            if end < len(text):
                last = min(last, len(self.tokens(text[:end])))
            mask[first:last] = [1] * (last - first)
        return mask

    def count_end(self, answer: list[int], mask: list[int]) -> None:
        """A model stops only if it learns a token to stop at."""
        places = [n for n, token in enumerate(answer) if token == self.end_marker][-1:]
        last = len(answer) - 1
        while last > max(places, default=-1):
            # A tool call may have another end token than a text has.
            if answer[last] in self.special:
                places.append(last)
            if answer[last] in self.special or self.tokenizer.decode(answer[last]).strip():
                break
            last -= 1
        if not places:
            if self.tokenizer.eos_token_id is None:
                raise BadInputError(
                    "the chat template ends an answer with no special token, and the tokenizer has "
                    "no 'eos_token', so the model could not learn to stop; give it one"
                )
            places.append(len(answer))
            answer.append(self.tokenizer.eos_token_id)
            mask.append(1)
        for place in places:
            mask[place] = 1
            self.stop_tokens.add(answer[place])


def extend(sample: Sample, ids: list[int]) -> bool:
    """If `ids` go on from the sample, adds their rest, which does not count."""
    if ids[: len(sample.ids)] != sample.ids:
        return False
    sample.mask += [0] * (len(ids) - len(sample.ids))
    sample.ids = list(ids)
    return True


def refuse_token(pattern: re.Pattern[str], value: Any, what: str) -> None:
    for text in texts_in(value, with_keys=True):
        if found := pattern.search(text):
            raise BadInputError(
                f"{what} spells the special token {found[0]}, which would pass for the chat "
                "template's own; remove it, or spell it otherwise"
            )
