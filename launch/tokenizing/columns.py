"""Finds the messages among a record's columns: as they are, ShareGPT's, Alpaca's, or as mapped."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenizing import BadInputError
from tokenizing.arrow import ClassName
from tokenizing.values import as_objects, decoded, says_something

Fields = dict[str, Any]

# The usual names of each place, of which the first that a record has is taken.
USUAL_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input"),
    "completion": ("completion", "output", "response", "solution", "answer"),
}
USUAL_KEYS = {"role": ("role", "from"), "content": ("content", "value")}
PLACES = (*USUAL_COLUMNS, "system", "tools", *USUAL_KEYS)
USUAL_ROLES = {
    "system": ("system",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot"),
    "tool": ("tool", "observation", "function_response"),
}
ROLE_OF = {name: role for role, names in USUAL_ROLES.items() for name in names}
OTHER_ROLES = ("developer", "ipython", "function")
REJECTED = re.compile(r"rejected(_(response|answer|output|completion))?|(response|answer)_rejected")
REMEDY = (
    "map them with --column messages=NAME, or with --column prompt=NAME --column completion=NAME"
)


@dataclass
class Columns:
    # What --column and --role say: a place or a role, and its name in the data.
    names: Sequence[tuple[str, str]] = ()
    roles: Sequence[tuple[str, str]] = ()
    ignored: Sequence[str] = ()
    # Those of these flags that have met their name.
    used: set[str] = field(default_factory=set)

    def keys(self) -> list[str]:
        """Those by which a file of conversations is known."""
        mapped = [name for place, name in self.names if place not in USUAL_KEYS]
        return [*USUAL_COLUMNS["messages"], *USUAL_COLUMNS["prompt"], "rejected", *mapped]

    def mapped(self, place: str, fields: Fields) -> list[str]:
        found = [name for each, name in self.names if each == place and name in fields]
        self.used.update(f"--column {place}={name}" for name in found)
        return found

    def layout(self, fields: Fields) -> tuple[list[str], list[str], list[str]]:
        """The columns of the messages, or else of the prompt and of the completion."""
        lists, prompts, answers = (self.mapped(place, fields) for place in USUAL_COLUMNS)
        if lists and not answers:
            return lists, [], []
        taken = {name for place, name in self.names if place not in USUAL_KEYS}
        free = {key.lower(): key for key in fields if key not in taken}
        free |= {key: key for key in fields if key not in taken}
        usual = {
            place: [free[name] for name in names if name in free][:1]
            for place, names in USUAL_COLUMNS.items()
        }
        if not (prompts or answers) and usual["messages"]:
            is_pair = "prompt" in free and "completion" in free and "messages" not in free
            if not is_pair:
                return usual["messages"], [], []
        if [name.lower() for name in usual["prompt"]] == ["instruction"]:
            usual["prompt"] += [free[name] for name in ("input", "context") if name in free]
        prompts = [*lists, *prompts] or usual["prompt"] or usual["messages"]
        return [], prompts, answers or usual["completion"]

    def is_conversation(self, fields: Fields) -> bool:
        fields = self.present(fields)
        lists, prompts, answers = self.layout(fields)
        return bool(lists or (prompts and answers) or rejected_in(fields))

    def present(self, fields: Fields) -> Fields:
        return {k: v for k, v in fields.items() if k not in self.ignored and v is not None}

    def place(self, stored: Fields) -> tuple[list[Fields], int, Fields]:
        """The messages, how many of them are a prompt that never counts, and the other columns."""
        fields = self.present(stored)
        lists, prompts, answers = self.layout(fields)
        if rejected := rejected_in(fields):
            raise preference_error(rejected, "completion" if lists or prompts else "messages")
        if not (lists or (prompts and answers)):
            raise BadInputError(f"it has {list(fields)}, which make no conversation; {REMEDY}")
        messages = [each for key in lists for each in as_objects(fields[key], f"'{key}'")]
        first = 0
        if not lists:
            earlier = history_in(fields)
            prompt = joined(fields, prompts, "user")
            answer = joined(fields, answers, "assistant")
            # Some data sets have the whole conversation for an answer.
            answer = answer[len(prompt) :] if answer[: len(prompt)] == prompt else answer
            messages, first = earlier + prompt + answer, 0 if earlier else len(prompt)
        rest = {
            key: value
            for key, value in fields.items()
            if key not in (*lists, *prompts, *answers) and says_something(value)
        }
        for place in ("system", "tools"):
            for name in self.mapped(place, fields):
                if name != place and name in rest:
                    if place in rest:
                        raise BadInputError(f"it has both '{name}' and '{place}'; --ignore one")
                    rest[place] = rest.pop(name)
        has_usual_roles = any(each.get("role") == "assistant" for each in messages)
        return [self.renamed(each, has_usual_roles) for each in messages], first, rest

    def renamed(self, stored: Fields, has_usual_roles: bool) -> Fields:
        """In a conversation that is spelled as templates take it, other roles are theirs too."""
        message = dict(stored)
        for place, usual in USUAL_KEYS.items():
            names = [*self.mapped(place, stored), *usual]
            name = next((each for each in names if stored.get(each) is not None), place)
            if name != place:
                if says_something(stored.get(place)):
                    raise BadInputError(f"a message has both '{name}' and '{place}'; remove one")
                message[place] = message.pop(name)
        if not isinstance(role := message.get("role"), str):
            return message
        for meant, name in self.roles:
            if name == role:
                self.used.add(f"--role {meant}={name}")
                return message | {"role": meant}
        if (plain := role.strip().lower()) in USUAL_ROLES:
            return message | {"role": plain}
        if (has_usual_roles and stored.get("role") == role) or role in OTHER_ROLES:
            return message
        if role == "function_call":
            return as_call(message)
        if (known := ROLE_OF.get(plain)) is None:
            raise BadInputError(
                f"the role '{role}' is unknown; say who it is, as with --role user={role} or "
                f"--role assistant={role}"
            )
        return message | {"role": known}


def rejected_in(fields: Fields) -> list[str]:
    return [k for k, v in fields.items() if REJECTED.fullmatch(k.lower()) and says_something(v)]


def preference_error(rejected: list[str], place: str) -> BadInputError:
    chosen = re.sub("(?i)rejected", "chosen", rejected[0])
    return BadInputError(
        f"it has '{rejected[0]}', so this is preference data, for DPO and its like, which Tandem "
        f"does not do. To learn the better answers alone, pass --column {place}={chosen} "
        f"--ignore {rejected[0]}"
    )


def joined(fields: Fields, names: list[str], role: str) -> list[Fields]:
    """Texts make one message, with an empty line between them."""
    for name in names:
        if isinstance(label := fields[name], ClassName) and label.number < 0:
            raise BadInputError(f"its '{name}' is {label}, which is no class, so it has no label")
    values = [str(fields[name]) if type(fields[name]) is int else fields[name] for name in names]
    if len(values) > 1:
        values = [*map(as_lines, values)]
    if all(isinstance(value, str) for value in values):
        return [{"role": role, "content": "\n\n".join(filter(None, values))}]
    if len(values) > 1:
        raise BadInputError(
            f"of {names}, each must be a text or a list of texts, since they are joined"
        )
    (value,) = values
    if isinstance(value, dict) and any(isinstance(item, str) for item in value.values()):
        return [value]
    messages = as_objects(value, f"'{names[0]}', which is no text,")
    is_parts = messages and all("type" in each and "role" not in each for each in messages)
    return [{"role": role, "content": messages}] if is_parts else messages


def as_lines(value: Any) -> Any:
    """Such as the choices of a question."""
    items = value if isinstance(value, list) else [value]
    is_plain = all(isinstance(item, str | int | float) for item in items)
    return "\n".join(map(str, items)) if is_plain else value


def history_in(fields: Fields) -> list[Fields]:
    """Takes out the earlier turns that Alpaca's layout has as pairs of texts. They count too."""
    pairs = decoded(fields.get("history"))
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        return []
    del fields["history"]
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def as_call(message: Fields) -> Fields:
    """ShareGPT's layout has a call, or a list of them, as the JSON text of a turn."""
    value = decoded(message.pop("content", None))
    functions = as_objects(value if isinstance(value, list) else [value], "a 'function_call'")
    calls = [{"type": "function", "function": function} for function in functions]
    return message | {"role": "assistant", "tool_calls": calls}
