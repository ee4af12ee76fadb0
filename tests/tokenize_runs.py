"""Runs launch/tokenize in the test's own process, since transformers is slow to import."""

import json
import runpy
import shutil
import sys

import numpy as np
import pytest
from conftest import BIN, ROOT


def run_module(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "launch")
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_module(name, run_name="__main__")


def tokenize(folder, *arguments, model="model", out=None):
    """With the tokenizer in `folder` / `model`. Returns a new folder of shards in `folder`."""
    out = out or folder / f"tokens é {len(list(folder.iterdir()))}"
    run_module("tokenizing", "--model", folder / model, "--out", out, *arguments)
    return out


def built_checkout(folder):
    """The launch scripts over this environment and these programs, with nothing left to do."""
    shutil.copytree(ROOT / "launch", folder / "launch")
    for name in ("setup", "build"):
        (folder / "launch" / name).write_text("#!/bin/sh\n")
    (folder / ".venv").symlink_to(sys.prefix)
    (folder / "build").mkdir()
    (folder / "build" / "bin").symlink_to(BIN)
    return folder / "launch"


def refusal(folder, *arguments, **options):
    """The message, once it is seen that nothing was written."""
    before = sorted(folder.rglob("*"))
    with pytest.raises(SystemExit) as failure:
        tokenize(folder, *arguments, **options)
    assert sorted(folder.rglob("*")) == before
    return failure.value.code


def stream(folder):
    return [token for path in sorted(folder.glob("*.npy")) for token in np.load(path).tolist()]


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records))
    return path
