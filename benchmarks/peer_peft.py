"""One rank of transformers with peft, under mpirun. It tunes and reports as tandem-lm does.

It has each saving that we know of, also those that transformers' Trainer lacks. The base is in the
compute dtype, nothing is recomputed, and the batches are on the device before the clock starts.
Conversations are shared out by their length, attention needs no mask, and the head runs only where
a target counts.
"""

import argparse
import importlib
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from peer import common_parser, join_job, train
from peer_kernels import Kernels, LigerKernels
from peft.helpers import disable_input_dtype_casting
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

IGNORED = -100


@dataclass(frozen=True)
class Conversation:
    tokens: Tensor
    targets: Tensor


@dataclass(frozen=True)
class Batch:
    # The decoder's arguments.
    inputs: dict[str, Any]
    # The rows whose targets count, and those targets.
    rows: Tensor
    targets: Tensor
    # Their number, over the mean number on a rank.
    weight: float


def read_conversations(path: Path) -> list[Conversation]:
    shard = load_file(path)
    tokens = shard["tokens"].long()
    targets = tokens.masked_fill(shard["mask"] == 0, IGNORED)
    return [
        Conversation(tokens[start : end - 1], targets[start + 1 : end])
        for start, end in itertools.pairwise(shard["offsets"].tolist())
    ]


def own_share(step: list[Conversation], is_padded: bool) -> list[Conversation]:
    """Padded ranks get equally many, of like length. Others get about equally many tokens."""
    ranks, rank = dist.get_world_size(), dist.get_rank()
    longest_first = sorted(step, key=lambda each: -len(each.tokens))
    if is_padded:
        count = len(step) // ranks
        return longest_first[rank * count :][:count]
    shares: list[list[Conversation]] = [[] for _ in range(ranks)]
    for conversation in longest_first:
        min(shares, key=lambda share: sum(len(each.tokens) for each in share)).append(conversation)
    return shares[rank]


def make_batch(step: list[Conversation], is_padded: bool, device: torch.device) -> Batch:
    own = own_share(step, is_padded)
    tokens, targets = [each.tokens for each in own], [each.targets for each in own]
    inputs: dict[str, Any]
    if is_padded:
        # Under causal attention no token sees the padding to its right.
        inputs = {"input_ids": nn.utils.rnn.pad_sequence(tokens, True).to(device)}
        flat = nn.utils.rnn.pad_sequence(targets, True, IGNORED).flatten()
    else:
        lengths = [len(each) for each in tokens]
        offsets = [0, *itertools.accumulate(lengths)]
        inputs = {
            "input_ids": torch.cat(tokens)[None].to(device),
            "position_ids": torch.cat([*map(torch.arange, lengths)])[None].to(device),
            "offsets": torch.tensor(offsets, dtype=torch.int32, device=device),
            "longest": max(lengths),
        }
        flat = torch.cat(targets)
    rows = (flat != IGNORED).nonzero().flatten()
    counted = sum(int((each.targets != IGNORED).sum()) for each in step)
    weight = len(rows) * dist.get_world_size() / counted
    return Batch(inputs, rows.to(device), flat[rows].to(device), weight)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_to_each(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor) -> Tensor:
    lengths = offsets.diff().tolist()
    parts = zip(*(each.split(lengths, 2) for each in (query, key, value)), strict=True)
    attend = functional.scaled_dot_product_attention
    mixed = [attend(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2) for q, k, v in parts]
    return torch.cat(mixed, 1)


def padding_free_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, **more: Any
) -> tuple[Tensor, None]:
    """FlashAttention with boundaries, or where there is none a call for each conversation.

    transformers' own needs the flash-attn package, and without it masks the whole row's scores.
    """
    offsets, longest = more["offsets"], more["longest"]
    if not query.is_cuda or query.dtype == torch.float32:
        return attend_to_each(query, key, value, offsets), None
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    mixed = varlen_attn(q, k, v, offsets, offsets, longest, longest, window_size=(-1, 0))
    assert isinstance(mixed, Tensor)
    return mixed[None], None


class Tuned(nn.Module):
    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        super().__init__()
        self.kernels = Kernels()
        if options.system == "liger":
            self.kernels = LigerKernels()
            importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
        transformers.AttentionInterface.register("padding_free", padding_free_attention)
        self.base: Any = transformers.AutoModelForCausalLM.from_pretrained(
            options.model,
            dtype=torch.bfloat16 if options.dtype == "bf16" else torch.float32,
            attn_implementation="sdpa" if options.system == "padded" else "padding_free",
        )
        # It puts the adapters, in fp32, into the base's own layers.
        peft.PeftModel.from_pretrained(self.base, options.adapter, is_trainable=True)
        for name, parameter in self.base.named_parameters():
            if "lora_B" in name:
                nn.init.zeros_(parameter)
        self.base.to(device).train()
        if options.system == "compiled":
            for layer in self.base.model.layers:
                layer.compile(dynamic=True)

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.base.model(**batch.inputs, use_cache=False).last_hidden_state
        rows = hidden.flatten(0, 1).index_select(0, batch.rows)
        return batch.weight * self.kernels.mean_loss(rows, self.base.lm_head.weight, batch.targets)


def main() -> None:
    parser = common_parser(["padded", "padding-free", "compiled", "liger"])
    parser.add_argument("--adapter", type=Path, required=True)
    options = parser.parse_args()
    device = join_job(options)
    # cuDNN's attention would build a plan for each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model: nn.Module = Tuned(options, device)
    trained = [each for each in model.parameters() if each.requires_grad]
    if dist.get_world_size() > 1:
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, broadcast_buffers=False
        )
    optimizer = torch.optim.AdamW(trained, options.lr, (0.9, 0.95), weight_decay=0, fused=True)
    conversations = read_conversations(options.data)
    size = options.global_batch
    batches = [
        make_batch(conversations[step * size :][:size], options.system == "padded", device)
        for step in range(options.steps)
    ]

    def loss_of(step: int) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=options.dtype == "bf16"):
            loss: Tensor = model(batches[step])
        return loss

    # peft would widen each layer's input to fp32, only for autocast to narrow it again.
    with disable_input_dtype_casting(model):
        train(options, device, optimizer, loss_of)


if __name__ == "__main__":
    main()
