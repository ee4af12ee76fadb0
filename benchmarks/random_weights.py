"""A model's folder with random weights, from which Tandem and transformers both start."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cluster import Cluster
from trial import is_sparse


def write_random_weights(config: Path, folder: Path) -> None:
    """In bf16, as published models have them."""
    import torch  # these take seconds
    import transformers

    torch.manual_seed(0)
    settings = {"model_type": "llama"} | json.loads(config.read_bytes())
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
        transformers.AutoConfig.for_model(**settings), dtype=torch.bfloat16
    )
    model.save_pretrained(folder)


@contextmanager
def first_weights(cluster: Cluster, config: Path) -> Iterator[Path | None]:
    """For `Trial.weights`. A Llama needs none, since its peers draw the weights as Tandem does."""
    if not is_sparse(config):
        yield None
        return
    with cluster.shared_folder() as folder:
        write_random_weights(config, Path(folder))
        yield Path(folder)
