"""The operations of the peers' Llama that Liger has kernels for: PyTorch's own, and Liger's."""

import importlib

import torch
from torch import Tensor
from torch.nn import functional


class Kernels:
    def norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, gain.shape, gain, eps)

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        def turned(x: Tensor) -> Tensor:
            first, second = x.chunk(2, -1)
            return x * cos + torch.cat((-second, first), -1) * sin

        return turned(query), turned(key)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def mean_loss(self, rows: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        scores = functional.linear(rows, head).log_softmax(-1, torch.float32)
        return functional.nll_loss(scores, targets)


class LigerKernels(Kernels):
    """The four that `apply_liger_kernel_to_llama` turns on, with their default settings."""

    def __init__(self) -> None:
        self.liger = importlib.import_module("liger_kernel.transformers.functional")

    def norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        normed: Tensor = self.liger.liger_rms_norm(x, gain, eps)
        return normed

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        query, key = self.liger.liger_rope(query, key, cos.unsqueeze(0), sin.unsqueeze(0))
        return query, key

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        gated: Tensor = self.liger.liger_swiglu(gate, up)
        return gated

    def mean_loss(self, rows: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        loss: Tensor = self.liger.liger_fused_linear_cross_entropy(rows, head, targets)
        return loss
