"""One rank of a PyTorch peer. It runs under mpirun, and trains and reports as tandem-lm does."""

import argparse
import json
import os
import re
import time
from pathlib import Path

import torch
import torch.distributed as dist
from peer_model import Llama
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=["fsdp2", "compiled", "ddp"])
    for flag in ("--model", "--data", "--out"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--seq-len", "--global-batch", "--steps", "--threads"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--dtype", choices=["fp32", "bf16"], required=True)
    return parser.parse_args()


def join_job(options: argparse.Namespace) -> torch.device:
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


def build(options: argparse.Namespace, device: torch.device) -> nn.Module:
    config = json.loads(options.model.read_bytes())
    torch.manual_seed(0)
    if options.system == "ddp":
        with device:
            model = Llama(config, lambda _: None)
        return nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, broadcast_buffers=False
        )
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    half = options.dtype == "bf16"
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if half else MixedPrecisionPolicy()
    compiles = options.system == "compiled"

    # Each block and the loss are compiled, and FSDP2's hooks stay outside, as in torchtitan.
    def place(block: nn.Module) -> None:
        if compiles:
            block.compile(fullgraph=True)
        fully_shard(block, mesh=mesh, mp_policy=policy)

    with device:
        model = Llama(config, place)
    if compiles:
        model.loss = torch.compile(model.loss, fullgraph=True)  # type: ignore[method-assign]
    fully_shard(model, mesh=mesh, mp_policy=policy)
    return model


def peak_rss_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> None:
    options = parse_arguments()
    torch.set_num_threads(options.threads)
    device = join_job(options)
    model = build(options, device)
    groups = [
        {"params": [each for each in model.parameters() if each.dim() >= 2], "weight_decay": 0.1},
        {"params": [each for each in model.parameters() if each.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=options.lr, betas=(0.9, 0.95), fused=True)
    tokens = torch.frombuffer(bytearray(options.data.read_bytes()), dtype=torch.uint16).long()
    windows = tokens.to(device).unfold(0, options.seq_len + 1, options.seq_len)
    autocast = options.system == "ddp" and options.dtype == "bf16"

    lines = []
    for step in range(options.steps):
        start = time.perf_counter()
        batch = windows[step * options.global_batch :][: options.global_batch]
        own = batch.chunk(dist.get_world_size())[dist.get_rank()]
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = model(own[:, :-1], own[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        mean = total.item() / dist.get_world_size()
        lines.append({"loss": mean, "step_ms": 1000 * (time.perf_counter() - start)})

    on_device = torch.cuda.max_memory_allocated() / 2**20 if device.type == "cuda" else 0.0
    peaks = torch.tensor([peak_rss_mib(), on_device], device=device)
    dist.all_reduce(peaks, dist.ReduceOp.MAX)
    lines[-1] |= dict(zip(("peak_rss_mib", "peak_device_mib"), peaks.tolist(), strict=True))
    if dist.get_rank() == 0:
        (options.out / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    dist.destroy_process_group()
    # A gloo thread that releases its last tensor while Python finalizes aborts the process.
    os._exit(0)


if __name__ == "__main__":
    main()
