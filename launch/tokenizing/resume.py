"""Refuses to resume a run on other tokens than those of its checkpoint.

A checkpoint cannot: it samples the content, and compares the times only of files that are still at
their paths, while edited data is tokenized into another folder.
"""

import json
import os
import tempfile
from pathlib import Path

from tokenizing import BadInputError

RECORD = ".tokens.json"


def check_and_record(out: Path, data: list[tuple[str, str | None]], allows_changes: bool) -> None:
    """`data` has each --data with the digest of its tokens, or None if it is passed on."""
    path = out / RECORD
    saved = sorted(each.parent.name for each in out.glob("checkpoints/step-*/manifest.json"))
    trained: list[str | None] = []
    if saved and path.exists():
        try:
            record = json.loads(path.read_bytes())
            # The last start may have ended before it saved anything.
            has_saved = not set(saved) <= set(record["checkpoints"])
            trained = list(record["started_on" if has_saved else "checkpoints_on"])
        except (ValueError, KeyError, TypeError) as error:
            raise BadInputError(f"'{path}' is damaged; delete it to resume unchecked") from error
    for (name, now), then in zip(data, trained, strict=False):
        if now and then and now != then and not allows_changes:
            raise BadInputError(
                f"'{name}' gives other tokens than the run in '{out}' was trained on, so the data, "
                "the tokenizer or a flag for reading has changed; undo that, use another --out, or "
                "pass --allow-changes"
            )
    digests = [digest for _, digest in data]
    if not (any(digests) or path.exists()):
        return
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=RECORD, dir=out) as scratch:
        draft = Path(scratch, RECORD)
        with draft.open("w") as file:
            json.dump(
                {"checkpoints": saved, "checkpoints_on": trained, "started_on": digests}, file
            )
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
