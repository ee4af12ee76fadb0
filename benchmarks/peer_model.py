"""Tandem's Llama in PyTorch: the same operations, and from one seed the same weights."""

from collections.abc import Callable
from typing import Any

import torch
from peer_kernels import Kernels
from torch import Tensor, nn
from torch.nn import functional

Config = dict[str, Any]


def matrix(config: Config, inputs: int, outputs: int) -> nn.Parameter:
    spread = config.get("initializer_range", 0.02)
    return nn.Parameter(torch.empty(outputs, inputs).normal_(0, spread))


def linear(config: Config, inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False, device="meta")  # it draws no random numbers
    layer.weight = matrix(config, inputs, outputs)
    return layer


def head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


class Norm(nn.Module):
    def __init__(self, config: Config, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.gain = nn.Parameter(torch.ones(config["hidden_size"]))
        self.eps: float = config.get("rms_norm_eps", 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.norm(x, self.gain, self.eps)


class Embedding(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.weight = matrix(config, config["hidden_size"], config["vocab_size"])

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.weight)


class Block(nn.Module):
    def __init__(self, config: Config, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        width, inner = config["hidden_size"], config["intermediate_size"]
        heads: int = config["num_attention_heads"]
        self.head_size = head_size(config)
        shared = (config.get("num_key_value_heads") or heads) * self.head_size
        self.query = linear(config, width, heads * self.head_size)
        self.key = linear(config, width, shared)
        self.value = linear(config, width, shared)
        self.out = linear(config, heads * self.head_size, width)
        self.gate = linear(config, width, inner)
        self.up = linear(config, width, inner)
        self.down = linear(config, inner, width)
        self.first_norm = Norm(config, kernels)
        self.second_norm = Norm(config, kernels)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.first_norm(x)
        query, key, value = (
            layer(normed).view(*x.shape[:2], -1, self.head_size).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        query, key = self.kernels.rotate(query, key, cos, sin)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=key.size(1) != query.size(1)
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.second_norm(x)
        result: Tensor = x + self.down(self.kernels.swiglu(self.gate(normed), self.up(normed)))
        return result


class Head(nn.Module):
    """From the last block's output to the mean loss."""

    def __init__(self, config: Config, kernels: Kernels, weight: nn.Parameter) -> None:
        super().__init__()
        self.kernels = kernels
        self.norm = Norm(config, kernels)
        self.weight = weight

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        return self.kernels.mean_loss(self.norm(x).flatten(0, 1), self.weight, targets.flatten())


class Llama(nn.Module):
    frequencies: Tensor

    def __init__(self, config: Config, kernels: Kernels, place: Callable[[Block], object]) -> None:
        """`place` gets each block as soon as it is built."""
        super().__init__()
        width, vocabulary = config["hidden_size"], config["vocab_size"]
        self.embedding = Embedding(config)
        self.layers = nn.ModuleList()
        for _ in range(config["num_hidden_layers"]):
            block = Block(config, kernels)
            place(block)
            self.layers.append(block)
        self.tied: bool = config.get("tie_word_embeddings", False)
        weight = self.embedding.weight if self.tied else matrix(config, width, vocabulary)
        self.head = Head(config, kernels, weight)
        exponents = torch.arange(0, head_size(config), 2) / -head_size(config)
        self.register_buffer("frequencies", config.get("rope_theta", 1e4) ** exponents)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.embedding(tokens)
        positions = torch.arange(tokens.size(1), device=tokens.device)
        angles = (positions.unsqueeze(1) * self.frequencies).repeat(1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        loss: Tensor = self.head(x, targets)
        return loss
