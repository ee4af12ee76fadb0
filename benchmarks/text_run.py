"""A run of tandem-lm on real text, from random weights to its validation loss."""

import argparse
import json
import math
from pathlib import Path

from cluster import BIN, HERE, Cluster, output_file, positive
from trial import Flags, batch_shape


def add_arguments(parser: argparse.ArgumentParser, sequences: int, steps: int, seeds: int) -> None:
    """With these defaults."""
    Cluster.add_arguments(parser)
    add = parser.add_argument
    add("--ranks", type=positive, help="default: one per GPU or slot, or else 2")
    add("--model", default=HERE / "115k.json", help="as for tandem-lm (default: 115k.json)")
    add("--data", help="as for tandem-lm (default: libtorch's headers)")
    batch = f"{sequences}x64"
    add("--batch", type=batch_shape, default=batch, metavar="BxT", help=f"per rank ({batch})")
    add("--micro-batch", type=positive, help="default: a rank's whole batch")
    add("--steps", type=positive, default=steps)
    add("--seeds", type=positive, default=seeds, help="how many")
    add("--eval-batches", type=positive, default=32)
    add("--json", type=output_file, help="also write every run's loss here")


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    options.cluster = Cluster.of(parser, options)
    options.ranks = options.cluster.choose_ranks(parser, options.ranks)
    return options


def describe(options: argparse.Namespace) -> str:
    sequences, length = options.batch
    return (
        f"{options.model}, {options.steps} steps of {sequences} x {length} tokens on each of "
        f"{options.ranks} rank(s), {options.cluster.describe()}, {options.seeds} seed(s)"
    )


def validation_loss(options: argparse.Namespace, name: str, more_flags: Flags) -> float:
    """Infinite if it is no number. A flag whose value is None is left out."""
    sequences, length = options.batch
    with options.cluster.shared_folder() as folder:
        flags = {
            "--model": options.model,
            "--data": options.data,
            "--seq-len": length,
            "--global-batch": options.ranks * sequences,
            "--micro-batch": options.micro_batch,
            "--steps": options.steps,
            "--eval-batches": options.eval_batches,
            "--device": options.device,
            "--out": folder,
        } | more_flags
        words = [word for flag in flags.items() if flag[1] is not None for word in flag]
        options.cluster.run(name, options.ranks, [BIN / "tandem-lm", "--no-save", *words])
        last = json.loads((Path(folder) / "metrics.jsonl").read_text().splitlines()[-1])
    return math.inf if last.get("val_loss") is None else float(last["val_loss"])
