"""One timed run of Tandem or a peer. All start from the same weights and see the same batches."""

import argparse
import array
import json
import math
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

# How far the runs' figures may differ. bf16 rounds by up to 2^-8, and from step to step that grows
# to percents, so there only the start is compared: the mean loss within one rounding, and within
# eight the gradient norm and the loss after one update. In fp32 the runs stay together to the end.
SAME_WORK = {
    "fp32": {"first_loss": 1e-4, "last_loss": 1e-4},
    "bf16": {"first_loss": 2**-8, "first_grad_norm": 2**-5, "second_loss": 2**-5},
}

# The systems that tandem-lm runs.
OURS = ("tandem", "plain", "without")

# What a case's option adds to the flags of "tandem". Like torchao, it runs every layer of a block
# in FP8, however small the model is.
OPTIONS: dict[str, dict[str, object]] = {
    "fp8": {"--dtype": "fp8", "--fp8-min-width": 0},
    "offload": {"--offload": "optimizer"},
    "muon": {"--optimizer": "muon"},
}
SPARSE_FAMILIES = ("qwen3_moe", "mixtral")

Flags = dict[str, object]
T = TypeVar("T")


@dataclass
class Result:
    step_ms: float
    peak_mib: float
    last_loss: float
    # The first step has the same weights in every run, and the second has one update more.
    first_loss: float
    first_grad_norm: float
    second_loss: float
    # How long rank 0 waited for communication. Only Tandem says.
    exposed_comm_ms: float | None
    # The share of the computed tokens that are padding, where a run says.
    padding: float | None = None


def batch_shape(text: str) -> tuple[int, int]:
    sizes = [int(size) if size.isdecimal() else 0 for size in text.split("x")]
    if len(sizes) != 2 or min(sizes) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not sequences x tokens, such as 4x256")
    return sizes[0], sizes[1]


def is_sparse(model: Path) -> bool:
    return json.loads(model.read_bytes()).get("model_type") in SPARSE_FAMILIES


def peers_model(text: str) -> Path:
    """A Llama that peer_model.py can be, or one of the sparse families."""
    path = Path(text).resolve()
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read '{text}': {error}") from error
    if not isinstance(config, dict) or not isinstance(config.get("vocab_size"), int):
        raise argparse.ArgumentTypeError(f"'{text}' has no vocab_size; pass a config.json")
    if is_sparse(path):
        return path
    for key in ("rope_scaling", "rope_parameters", "attention_bias", "mlp_bias", "pad_token_id"):
        if config.get(key) is not None and config[key] is not False:
            raise argparse.ArgumentTypeError(f"the peers' Llama has no {key}; remove it")
    if config.get("model_type", "llama") != "llama":
        families = ", ".join(("llama", *SPARSE_FAMILIES))
        raise argparse.ArgumentTypeError(f"'{text}' is none of the peers' families: {families}")
    return path


def peers_llama(text: str) -> Path:
    path = peers_model(text)
    if is_sparse(path):
        raise argparse.ArgumentTypeError(f"'{text}' is sparse; this benchmark takes a Llama")
    return path


@dataclass(frozen=True)
class Trial:
    cluster: Cluster
    model: Path
    ranks: int
    threads: int
    sequences: int  # of a rank, or of the `context_size` ranks that split them
    length: int
    steps: int
    warm_up_steps: int = 2
    peers_keep_memory: bool = False
    dtype: str | None = None  # by default the cluster's
    option: str | None = None  # of OPTIONS
    micro_batches: int = 1  # of `sequences` each; the peers run only one
    emulated: bool = False  # Tandem runs on the tests' emulated GPU, and the peers on the CPU
    weights: Path | None = None  # the folder that a sparse model starts from
    # These are Tandem's alone. The peers' auxiliary loss would be another: that of a whole batch.
    expert_size: int = 1
    context_size: int = 1
    aux_loss: float = 0

    def describe(self) -> str:
        text = f"{self.model.stem}, {self.sequences} x {self.length} tokens per rank"
        text += f", {self.micro_batches} times a step" if self.micro_batches > 1 else ""
        text += f", Tandem with --expert-size {self.expert_size}" if self.expert_size > 1 else ""
        return text + (f", Tandem with {self.option}" if self.option else "")

    def global_batch(self) -> int:
        return self.ranks // self.context_size * self.micro_batches * self.sequences

    def count_samples(self) -> int:
        return (self.warm_up_steps + self.steps) * self.global_batch()

    def tokens_per_step(self) -> float:
        """Of all ranks in a timed step, without padding."""
        return self.global_batch() * self.length

    def draw_tokens(self, count: int) -> list[int]:
        """As uneven as words are, so that the loss falls, and tells whether a run has learnt."""
        vocabulary = min(json.loads(self.model.read_bytes())["vocab_size"], 2**16)
        odds = [1 / (1 + token) for token in range(vocabulary)]
        return random.Random(0).choices(range(vocabulary), odds, k=count)

    def prepare(self, system: str, folder: Path) -> Flags:
        """Writes the data into `folder`, and returns the flags that say what to train on what."""
        tokens = self.draw_tokens(self.count_samples() * self.length + 1)
        data = folder / "tokens.bin"
        data.write_bytes(array.array("H", tokens).tobytes())
        flags: Flags = {"--model": self.weights or self.model, "--data": data}
        flags |= {"--seq-len": self.length}
        return flags | ({"--token-dtype": "u16"} if system in OURS else {})

    def peer(self) -> Path:
        return HERE / ("peer_sparse.py" if self.weights else "peer.py")

    def typical_ms(self, steps_ms: list[float]) -> float:
        return statistics.median(steps_ms)

    def metrics_of(
        self, system: str, *more_flags: object, environment: Sequence[str] = ()
    ) -> list[dict[str, float]]:
        """Runs it, and returns a line for each step."""
        on_gpus = self.cluster.device == "cuda"
        with self.cluster.shared_folder() as folder:
            flags = self.prepare(system, Path(folder)) | {
                "--global-batch": self.global_batch(),
                "--steps": self.warm_up_steps + self.steps,
                "--lr": 3e-4,
                "--threads": self.threads,
                "--device": self.cluster.device,
                "--dtype": self.dtype or self.cluster.usual_dtype(),
                "--out": folder,
            }
            program: list[object] = ["env", f"OMP_NUM_THREADS={self.threads}", *environment]
            if system in OURS:
                # A fallback to libtorch's kernels is then an error, and not a slower Tandem.
                program += ["TANDEM_KERNELS=tandem"] if on_gpus else []
                program += [BIN / ("tandem-lm-emulated" if self.emulated else "tandem-lm")]
                program += ["--no-shuffle", "--no-save"]
                program += ["--plain-layers"] if system == "plain" else []
                flags |= {"--schedule": "constant", "--warmup": 0, "--val-fraction": 0}
                flags |= {"--device": "cuda"} if self.emulated else {}
                flags |= {"--micro-batch": self.sequences} if self.micro_batches > 1 else {}
                flags |= {"--expert-size": self.expert_size} if self.expert_size > 1 else {}
                flags |= {"--context-size": self.context_size} if self.context_size > 1 else {}
                flags |= {"--aux-loss": self.aux_loss} if self.weights else {}
                flags |= OPTIONS[self.option] if self.option and system == "tandem" else {}
            else:
                program += KEEP_FREED_MEMORY if self.peers_keep_memory else ()
                program += [sys.executable, self.peer(), system]
            program += [word for flag in flags.items() for word in flag]
            self.cluster.run(system, self.ranks, [*program, *more_flags])
            metrics = (Path(folder) / "metrics.jsonl").read_text()
        return [json.loads(line) for line in metrics.splitlines()]

    def run(self, system: str, *more_flags: object, environment: Sequence[str] = ()) -> Result:
        on_gpus = self.cluster.device == "cuda"
        all_lines = self.metrics_of(system, *more_flags, environment=environment)
        lines = all_lines[self.warm_up_steps :]
        waits = [line["exposed_comm_ms"] for line in lines if "exposed_comm_ms" in line]
        padding = [line["padding"] for line in lines if "padding" in line]
        return Result(
            step_ms=self.typical_ms([line["step_ms"] for line in lines]),
            peak_mib=lines[-1]["peak_device_mib" if on_gpus else "peak_rss_mib"],
            last_loss=lines[-1]["loss"],
            first_loss=all_lines[0]["loss"],
            first_grad_norm=all_lines[0]["grad_norm"],
            second_loss=all_lines[1]["loss"],
            exposed_comm_ms=statistics.median(waits) if waits else None,
            padding=statistics.mean(padding) if padding else None,
        )

    def peak_tensor_mib(self, system: str) -> float:
        """Of the CPU rank that has most. Counting takes time, so it has a run of its own."""
        with tempfile.TemporaryDirectory() as folder:
            # LD_PRELOAD cannot hold a path with spaces, as the checkout's may be.
            library = Path(folder) / "counter.so"
            library.symlink_to(BIN / "tensor-bytes.so")
            counter = [f"LD_PRELOAD={library}", f"TANDEM_TENSOR_BYTES={folder}/"]
            # The counter would miss shared buffers; private ones are as large.
            flags = ["--no-share-buffers"] if system in OURS else []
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


def median_peak_mib(results: Iterable[Result]) -> float:
    return statistics.median(each.peak_mib for each in results)


def step_range(results: Sequence[Result]) -> str:
    times = [each.step_ms for each in results]
    return f"({min(times):.0f} to {max(times):.0f})"


def require_same_work(
    results: Iterable[Sequence[Result]], dtype: str, same_optimizer: bool = True
) -> None:
    runs = [each for some in results for each in some]
    tolerances = {
        figure: tolerance
        for figure, tolerance in SAME_WORK[dtype].items()
        if same_optimizer or figure.startswith("first_")
    }
    # Any last loss must be finite; metrics.jsonl has null for one that is not.
    for figure, tolerance in ({"last_loss": math.inf} | tolerances).items():
        values = [getattr(each, figure) for each in runs]
        if None in values or not all(abs(each / min(values) - 1) <= tolerance for each in values):
            sys.exit(f"the runs did not do the same work; their {figure} is {values}")
