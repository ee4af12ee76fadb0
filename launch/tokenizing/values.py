"""The values of a record, which tables hold in other forms than JSON does."""

from collections.abc import Collection
from typing import Any

from tokenizing import BadInputError
from tokenizing.records import parse_json


def says_something(value: Any) -> bool:
    return value is not None and value not in ("", [], {})


def without_nulls(value: Any, but: Collection[str]) -> Any:
    if isinstance(value, list):
        return [without_nulls(item, but) for item in value]
    if isinstance(value, dict):
        return {k: without_nulls(v, but) for k, v in value.items() if v is not None or k in but}
    return value


def decoded(value: Any) -> Any:
    """Tables, and OpenAI's API, hold nested values as JSON text."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError:
        return value


def as_objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = decoded(value)
    if isinstance(value, dict) and value and all(isinstance(v, list) for v in value.values()):
        # As `datasets` stores a Sequence of objects.
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    objects = [decoded(item) for item in value] if isinstance(value, list) else None
    if objects is None or not all(isinstance(item, dict) for item in objects):
        raise BadInputError(f"{what} is no list of objects")
    return objects
