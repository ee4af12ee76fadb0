"""Fetches a model from Hugging Face into their client's cache."""

import re
from collections.abc import Sequence
from pathlib import Path

from tokenizing import BadInputError
from tokenizing.tokenizer_files import TOKENIZER_FILES

NAME = re.compile(r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>.+))?", re.ASCII)
WEIGHTS = ("model.safetensors", "model-*.safetensors", "model.safetensors-*.safetensors")
MODEL_FILES = (
    *TOKENIZER_FILES,
    *WEIGHTS,
    *("model.safetensors.index.json", "generation_config.json", "preprocessor_config.json"),
)


def is_name(model: str) -> bool:
    return not Path(model).exists() and bool(NAME.fullmatch(model))


def fetch(model: str, patterns: Sequence[str]) -> Path:
    """Where the hub cannot be reached, it takes what the cache has."""
    from huggingface_hub import errors, snapshot_download

    if not (parts := NAME.fullmatch(model)):
        raise BadInputError(f"'{model}' is no name at Hugging Face; write OWNER/NAME")
    try:
        folder = snapshot_download(
            parts["name"], revision=parts["revision"], allow_patterns=list(patterns)
        )
    except errors.GatedRepoError as error:
        raise BadInputError(
            f"'{model}' is gated; accept its terms on its page at Hugging Face, and log in with "
            ".venv/bin/hf auth login, or set HF_TOKEN"
        ) from error
    except Exception as error:  # those of its HTTP library among them
        raise BadInputError(
            f"'{model}' is no folder here, and cannot be fetched from Hugging Face; check the "
            f"name, the network, and for a private model HF_TOKEN. The cause: {summary(error)}"
        ) from error
    return Path(folder)


def summary(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def tokenizer_folder(model: str) -> Path:
    if is_name(model):
        return fetch(model, TOKENIZER_FILES)
    if not Path(model).exists():
        raise BadInputError(f"--model: there is no folder '{model}'")
    return Path(model).parent if Path(model).name == "config.json" else Path(model)


def download(model: str) -> Path:
    folder = fetch(model, MODEL_FILES)
    if not any(any(folder.glob(pattern)) for pattern in WEIGHTS):
        raise BadInputError(
            f"'{model}' has no model.safetensors; load it in transformers, write it with "
            "save_pretrained, and pass that folder"
        )
    return folder
