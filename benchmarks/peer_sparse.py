"""One rank of FSDP2 over transformers' sparse model, under mpirun.

Its experts take `_grouped_mm`, the fastest form that transformers has in PyTorch's own operations.
"""

import argparse
from typing import Any

import torch
import transformers
from peer import adamw, common_parser, join_job, sharder, train_on_tokens
from peer_kernels import Kernels
from torch import Tensor, nn


class Head(nn.Module):
    """From the normalised hidden states to the mean loss."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.kernels = Kernels()
        self.weight = weight

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        return self.kernels.mean_loss(x.flatten(0, 1), self.weight, targets.flatten())


class Sparse(nn.Module):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        whole: Any = transformers.AutoModelForCausalLM.from_pretrained(
            options.model,
            dtype=torch.float32,
            attn_implementation="sdpa",
            experts_implementation="grouped_mm",
        )
        self.decoder: Any = whole.model
        self.head = Head(whole.lm_head.weight)
        self.train()

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        loss: Tensor = self.head(self.decoder(tokens, use_cache=False).last_hidden_state, targets)
        return loss


def main() -> None:
    options = common_parser(["fsdp2", "compiled"]).parse_args()
    device = join_job(options)
    model = Sparse(options)
    shard = sharder(options, device)
    if options.system == "compiled":
        for part in (*model.decoder.layers, model.head):
            part.compile()
    for layer in model.decoder.layers:
        shard(layer)
    if not model.decoder.config.tie_word_embeddings:
        shard(model.decoder.embed_tokens)
        shard(model.head, reshard_after_forward=False)
    shard(model)
    train_on_tokens(options, device, model, adamw(options, model))


if __name__ == "__main__":
    main()
