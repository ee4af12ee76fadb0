"""Loads a model's tokenizer, and keeps what tandem-lm needs of it beside the shards."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from tokenizing import BadInputError

SETTINGS = "tokenizer_config.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tekken.json")
OTHERS = (SETTINGS, "special_tokens_map.json", "added_tokens.json")
# All that transformers may read for a tokenizer, as patterns.
TOKENIZER_FILES = (
    *VOCABULARIES,
    *OTHERS,
    *("config.json", "tokenizer.model.*", "vocab.txt", "spiece.model", "sentencepiece*.model"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)


def load_tokenizer(model: str, folder: Path) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer  # slow, so not before the flags are checked

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise BadInputError(f"--model: '{model}' has no tokenizer to load: {error}") from error
    # Given only a config.json, transformers makes an empty one.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise BadInputError(f"--model: '{model}' has no tokenizer files")
    return tokenizer


def sample_vocabulary(tokenizer: Any) -> dict[str, int]:
    """Some tokens and their ids, by which tandem-lm tells another tokenizer's shards."""
    added = tokenizer.get_added_vocab()
    tokens = sorted(item for item in tokenizer.get_vocab().items() if item[0] not in added)
    return dict(tokens[:: len(tokens) // 32 + 1])


def copy_tokenizer(model: Path, tokenizer: Any, folder: Path) -> None:
    """For the export. Copies, since files that transformers saves anew need that version of it."""
    folder.mkdir()
    for name in (*VOCABULARIES, *OTHERS):
        if (model / name).is_file():
            shutil.copyfile(model / name, folder / name)
    path_of_settings = folder / SETTINGS
    settings = json.loads(path_of_settings.read_bytes()) if path_of_settings.exists() else {}
    # The class may have followed from the model's config.json, which does not come along.
    changed = {"tokenizer_class": type(tokenizer).__name__} | settings
    if isinstance(templates := tokenizer.chat_template, dict):
        changed["chat_template"] = [{"name": k, "template": v} for k, v in templates.items()]
    elif templates and templates != settings.get("chat_template"):
        (folder / "chat_template.jinja").write_bytes(templates.encode())
    if changed != settings:
        path_of_settings.write_text(json.dumps(changed, indent=2) + "\n")
