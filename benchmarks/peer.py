"""One rank of a PyTorch peer. It runs under mpirun, and trains and reports as tandem-lm does."""

import argparse
import functools
import gc
import itertools
import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import peer_fp8
import torch
import torch.distributed as dist
from peer_kernels import Kernels, LigerKernels
from peer_model import Llama
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor


def common_parser(systems: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("system", choices=systems)
    for flag in ("--model", "--data", "--out"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--seq-len", "--global-batch", "--steps", "--threads"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--dtype", choices=["fp32", "bf16"], required=True)
    return parser


def join_job(options: argparse.Namespace) -> torch.device:
    torch.set_num_threads(options.threads)
    device = torch.device("cpu")
    if options.device == "cuda":
        device = torch.device("cuda", int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] == os.environ["OMPI_COMM_WORLD_SIZE"]:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        "nccl" if options.device == "cuda" else "gloo",
        init_method=f"file://{options.out / 'rendezvous'}",
        rank=int(os.environ["OMPI_COMM_WORLD_RANK"]),
        world_size=int(os.environ["OMPI_COMM_WORLD_SIZE"]),
    )
    return device


def sharder(options: argparse.Namespace, device: torch.device) -> Callable[..., object]:
    """`fully_shard` over all ranks, in the run's dtype."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    half = options.dtype == "bf16"
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if half else MixedPrecisionPolicy()
    return functools.partial(fully_shard, mesh=mesh, mp_policy=policy)


def build(options: argparse.Namespace, device: torch.device) -> nn.Module:
    config = json.loads(options.model.read_bytes())
    kernels = LigerKernels() if options.system == "liger" else Kernels()
    torch.manual_seed(0)
    if options.system == "ddp":
        with device:
            model = Llama(config, kernels, lambda _: None)
        return nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, broadcast_buffers=False
        )
    shard = sharder(options, device)
    compiles = options.system in ("compiled", "torchao")

    # Each block and the loss are compiled, and FSDP2's hooks stay outside, as in torchtitan.
    def place(block: nn.Module) -> None:
        if options.system == "torchao":
            peer_fp8.convert(block, device)
        if compiles:
            block.compile(fullgraph=True)
        shard(block)

    with device:
        model = Llama(config, kernels, place)
    if compiles:
        model.head.compile(fullgraph=True)
    if not model.tied:
        shard(model.embedding)
        shard(model.head, reshard_after_forward=False)
    shard(model)
    return model


def clip(parameters: list[nn.Parameter]) -> Tensor:
    """Returns the norm. Nothing here makes the host wait."""
    norm = nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
    if isinstance(norm, DTensor):
        norm = norm.full_tensor()
    nn.utils.clip_grads_with_norm_(parameters, 1.0, norm)
    return norm


class Clock:
    """On a GPU it marks the stream, so that the host can run ahead, as a trainer lets it."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.events: list[torch.cuda.Event] = []
        self.seconds: list[float] = []

    def mark(self) -> None:
        if self.on_gpu:
            self.events.append(torch.cuda.Event(enable_timing=True))
            self.events[-1].record()
        else:
            self.seconds.append(time.perf_counter())

    def intervals_ms(self) -> list[float]:
        if self.on_gpu:
            self.events[-1].synchronize()
            return [start.elapsed_time(end) for start, end in itertools.pairwise(self.events)]
        return [1000 * (end - start) for start, end in itertools.pairwise(self.seconds)]


def peak_rss_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def train(
    options: argparse.Namespace,
    device: torch.device,
    optimizer: torch.optim.Optimizer,
    loss_of: Callable[[int], Tensor],
) -> NoReturn:
    """Runs the steps and reports them. A step's loss is the mean of the ranks' `loss_of(step)`."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    losses, norms = [], []
    clock = Clock(device)
    clock.mark()
    for step in range(options.steps):
        loss = loss_of(step)
        loss.backward()
        losses.append(loss.detach())
        norms.append(clip(parameters))
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            # What compiling and tuning have made is to cost neither time nor memory.
            gc.collect()
            gc.freeze()
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
        clock.mark()

    means = torch.stack(losses) / dist.get_world_size()
    dist.all_reduce(means)
    figures = zip(means.tolist(), torch.stack(norms).tolist(), clock.intervals_ms(), strict=True)
    lines = [{"loss": mean, "grad_norm": norm, "step_ms": ms} for mean, norm, ms in figures]
    on_device = torch.cuda.max_memory_allocated() / 2**20 if device.type == "cuda" else 0.0
    peaks = torch.tensor([peak_rss_mib(), on_device], device=device)
    dist.all_reduce(peaks, dist.ReduceOp.MAX)
    lines[-1] |= dict(zip(("peak_rss_mib", "peak_device_mib"), peaks.tolist(), strict=True))
    if dist.get_rank() == 0:
        (options.out / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    dist.destroy_process_group()
    # A gloo thread that releases its last tensor while Python finalizes aborts the process.
    os._exit(0)


def adamw(options: argparse.Namespace, model: nn.Module) -> torch.optim.AdamW:
    parameters = list(model.parameters())
    groups = [
        {"params": [each for each in parameters if each.dim() >= 2], "weight_decay": 0.1},
        {"params": [each for each in parameters if each.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=options.lr, betas=(0.9, 0.95), fused=True)


def train_on_tokens(
    options: argparse.Namespace,
    device: torch.device,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
) -> NoReturn:
    """`model(tokens, targets)` is the mean loss."""
    tokens = torch.frombuffer(bytearray(options.data.read_bytes()), dtype=torch.uint16).long()
    windows = tokens.to(device).unfold(0, options.seq_len + 1, options.seq_len)
    autocast = options.system == "ddp" and options.dtype == "bf16"

    def loss_of(step: int) -> Tensor:
        batch = windows[step * options.global_batch :][: options.global_batch]
        own = batch.chunk(dist.get_world_size())[dist.get_rank()]
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss: Tensor = model(own[:, :-1], own[:, 1:])
        return loss

    train(options, device, optimizer, loss_of)


def main() -> None:
    options = common_parser(["fsdp2", "compiled", "liger", "torchao", "ddp"]).parse_args()
    device = join_job(options)
    model = build(options, device)
    optimizer = adamw(options, model)
    if options.system == "torchao":
        optimizer.register_step_post_hook(lambda *_: peer_fp8.find_scales(model))
    train_on_tokens(options, device, model, optimizer)


if __name__ == "__main__":
    main()
