"""torchao's FP8 training for the peers' Llama, with the settings that torchtitan advises."""

import torch
import torch.distributed as dist
from torch import nn


def convert(block: nn.Module, device: torch.device) -> None:
    """One scale for each tensor, and gathers in FP8. On a CPU, torchao emulates the products."""
    from torchao import float8  # the other peers run without torchao

    config = float8.Float8LinearConfig(
        enable_fsdp_float8_all_gather=dist.get_world_size() > 1, emulate=device.type == "cpu"
    )
    float8.convert_to_float8_training(block, config=config)


def find_scales(model: nn.Module) -> None:
    """Of all weights, with one all-reduce after the update."""
    from torchao import float8

    float8.precompute_float8_dynamic_scale_for_fsdp(model)
