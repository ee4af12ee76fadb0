"""One timed run of Tandem or a peer. All start from the same weights and see the same batches."""

import argparse
import array
import json
import random
import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from cluster import BIN, HERE, Cluster

# What a World asks of glibc on the CPU.
KEEP_FREED_MEMORY = ("MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**31 - 1}")

T = TypeVar("T")


@dataclass
class Result:
    step_ms: float
    peak_mib: float
    last_loss: float
    # How long rank 0 waited for communication. Only Tandem says.
    exposed_comm_ms: float | None


def batch_shape(text: str) -> tuple[int, int]:
    sizes = [int(size) if size.isdecimal() else 0 for size in text.split("x")]
    if len(sizes) != 2 or min(sizes) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not sequences x tokens, such as 4x256")
    return sizes[0], sizes[1]


def peers_model(text: str) -> Path:
    path = Path(text).resolve()
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read '{text}': {error}") from error
    if not isinstance(config, dict) or not isinstance(config.get("vocab_size"), int):
        raise argparse.ArgumentTypeError(f"'{text}' has no vocab_size; pass a Llama's config.json")
    for key in ("rope_scaling", "rope_parameters", "attention_bias", "mlp_bias", "pad_token_id"):
        if config.get(key) is not None and config[key] is not False:
            raise argparse.ArgumentTypeError(f"the peers' Llama has no {key}; remove it")
    if config.get("model_type", "llama") != "llama":
        raise argparse.ArgumentTypeError(f"'{text}' is no Llama, which is all that the peers have")
    return path


@dataclass(frozen=True)
class Trial:
    cluster: Cluster
    model: Path
    ranks: int
    threads: int
    sequences: int  # of a rank
    length: int
    steps: int
    warm_up_steps: int = 2
    peers_keep_memory: bool = False

    def run(self, system: str, *more_flags: object, environment: Sequence[str] = ()) -> Result:
        steps = self.warm_up_steps + self.steps
        on_gpus = self.cluster.device == "cuda"
        # Other hosts must see the folder, as they see the programs.
        shared = BIN.parent if self.cluster.hostfile else None
        with tempfile.TemporaryDirectory(dir=shared) as folder:
            data = Path(folder) / "tokens.bin"
            vocabulary = min(json.loads(self.model.read_bytes())["vocab_size"], 2**16)
            count = steps * self.ranks * self.sequences * self.length + 1
            # As uneven as words are, so that the loss falls, and tells whether a run has learnt.
            odds = [1 / (1 + token) for token in range(vocabulary)]
            tokens = random.Random(0).choices(range(vocabulary), odds, k=count)
            data.write_bytes(array.array("H", tokens).tobytes())

            flags = {
                "--model": self.model,
                "--data": data,
                "--seq-len": self.length,
                "--global-batch": self.ranks * self.sequences,
                "--steps": steps,
                "--lr": 3e-4,
                "--threads": self.threads,
                "--device": self.cluster.device,
                "--dtype": "bf16" if on_gpus else "fp32",
                "--out": folder,
            }
            program: list[object] = ["env", f"OMP_NUM_THREADS={self.threads}", *environment]
            if system in ("tandem", "plain"):
                program += [BIN / "tandem-lm", "--no-shuffle", "--no-save"]
                program += ["--plain-layers"] if system == "plain" else []
                flags |= {"--schedule": "constant", "--warmup": 0, "--val-fraction": 0}
            else:
                program += KEEP_FREED_MEMORY if self.peers_keep_memory else ()
                program += [sys.executable, HERE / "peer.py", system]
            program += [word for flag in flags.items() for word in flag]
            self.cluster.run(system, self.ranks, [*program, *more_flags])
            metrics = (Path(folder) / "metrics.jsonl").read_text()

        lines = [json.loads(line) for line in metrics.splitlines()][self.warm_up_steps :]
        waits = [line["exposed_comm_ms"] for line in lines if "exposed_comm_ms" in line]
        return Result(
            step_ms=statistics.median(line["step_ms"] for line in lines),
            peak_mib=lines[-1]["peak_device_mib" if on_gpus else "peak_rss_mib"],
            last_loss=lines[-1]["loss"],
            exposed_comm_ms=statistics.median(waits) if waits else None,
        )

    def peak_tensor_mib(self, system: str) -> float:
        """Of the CPU rank that has most. Counting takes time, so it has a run of its own."""
        with tempfile.TemporaryDirectory() as folder:
            # LD_PRELOAD cannot hold a path with spaces, as the checkout's may be.
            library = Path(folder) / "counter.so"
            library.symlink_to(BIN / "tensor-bytes.so")
            counter = [f"LD_PRELOAD={library}", f"TANDEM_TENSOR_BYTES={folder}/"]
            # The counter would miss shared buffers; private ones are as large.
            flags = ["--no-share-buffers"] if system in ("tandem", "plain") else []
            replace(self, warm_up_steps=1, steps=1).run(system, *flags, environment=counter)
            peaks = [path.read_bytes() for path in Path(folder).iterdir() if path != library]
        return max(int.from_bytes(peak, sys.byteorder) for peak in peaks) / 2**20


def in_turns(entrants: Sequence[T], rounds: int) -> Iterator[T]:
    """Each round starts one further on, so that a drift of the machine favours none."""
    for turn in range(rounds):
        first = turn % len(entrants)
        yield from [*entrants[first:], *entrants[:first]]


def median_step_ms(results: Iterable[Result]) -> float:
    return statistics.median(each.step_ms for each in results)


def step_range(results: Sequence[Result]) -> str:
    times = [each.step_ms for each in results]
    return f"({min(times):.0f} to {max(times):.0f})"


def require_same_work(results: Iterable[Sequence[Result]], device: str) -> None:
    losses = [each.last_loss for runs in results for each in runs]
    tolerance = 0.002 if device == "cuda" else 0.0001
    if None in losses or not all(abs(loss / min(losses) - 1) <= tolerance for loss in losses):
        sys.exit(f"the last losses differ, so the runs did not do the same work: {losses}")
