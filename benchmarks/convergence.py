"""Trains one model on real text in bf16, in FP8 and with a bf16 state, and compares the losses.

Each runs from several seeds. Runs with one seed have the same first weights and batches.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

from cluster import BIN, HERE, Cluster, output_file, positive, write_figures
from trial import OPTIONS, batch_shape

BASELINE = "bf16"
VARIANTS: dict[str, dict[str, object]] = {
    BASELINE: {},
    "fp8": OPTIONS["fp8"],
    "bf16-state": {"--state-dtype": "bf16"},
}
# Of the mean validation loss, over the baseline's.
MOST_CHANGE = 0.01


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/convergence", description=__doc__)
    Cluster.add_arguments(parser)
    add = parser.add_argument
    add("--ranks", type=positive, help="default: one per GPU or slot, or else 2")
    add("--model", default=HERE / "115k.json", help="as for tandem-lm (default: 115k.json)")
    add("--data", help="as for tandem-lm (default: libtorch's headers)")
    add("--batch", type=batch_shape, default=(4, 64), metavar="BxT", help="per rank (4x64)")
    add("--micro-batch", type=positive, help="default: a rank's whole batch")
    add("--steps", type=positive, default=300)
    add("--lr", help="as for tandem-lm")
    add("--seeds", type=positive, default=8, help="how many")
    add("--eval-batches", type=positive, default=32)
    add("--variants", choices=VARIANTS, nargs="+", default=[*VARIANTS], help="bf16 always runs")
    add("--json", type=output_file, help="also write every run's loss here")
    options = parser.parse_args()
    options.cluster = cluster = Cluster.of(parser, options)
    options.ranks = cluster.choose_ranks(parser, options.ranks)
    return options


def validation_loss(options: argparse.Namespace, variant: str, seed: int) -> float:
    sequences, length = options.batch
    with options.cluster.shared_folder() as folder:
        flags = {
            "--model": options.model,
            "--data": options.data,
            "--seq-len": length,
            "--global-batch": options.ranks * sequences,
            "--micro-batch": options.micro_batch,
            "--steps": options.steps,
            "--lr": options.lr,
            "--eval-batches": options.eval_batches,
            "--seed": seed,
            "--device": options.device,
            "--dtype": "bf16",
            "--out": folder,
        } | VARIANTS[variant]
        words = [word for flag in flags.items() if flag[1] is not None for word in flag]
        options.cluster.run(variant, options.ranks, [BIN / "tandem-lm", "--no-save", *words])
        last = json.loads((Path(folder) / "metrics.jsonl").read_text().splitlines()[-1])
    if last.get("val_loss") is None:
        sys.exit(f"{variant} with seed {seed} has no finite validation loss")
    return float(last["val_loss"])


def main() -> None:
    options = parse_arguments()
    sequences, length = options.batch
    print(
        f"{options.model}, {options.steps} steps of {sequences} x {length} tokens on each of "
        f"{options.ranks} rank(s), {options.cluster.describe()}, {options.seeds} seed(s)\n"
        f"{'':12}{'mean loss':>10}{'spread':>9}{'change':>9}   by seed",
        flush=True,
    )
    figures = {}
    baseline: list[float] = []
    for variant in dict.fromkeys([BASELINE, *options.variants]):
        losses = [validation_loss(options, variant, seed) for seed in range(options.seeds)]
        baseline = baseline or losses
        mean = statistics.mean(losses)
        spread = (max(losses) - min(losses)) / mean
        change = mean / statistics.mean(baseline) - 1
        by_seed = [ours / theirs - 1 for ours, theirs in zip(losses, baseline, strict=True)]
        line = f"{variant:12}{mean:10.4f}{spread:9.2%}"
        if variant != BASELINE:
            outcome = "met" if abs(change) <= MOST_CHANGE else "MISSED"
            line += f"{change:+9.2%}   {' '.join(f'{each:+.2%}' for each in by_seed)}   {outcome}"
        print(line, flush=True)
        figures[variant] = {"losses": losses, "spread": spread, "change": change}
        write_figures(options.json, figures)
    print(f"\nThe spread is the seeds' range over their mean. Target: within {MOST_CHANGE:.0%}.")


if __name__ == "__main__":
    main()
