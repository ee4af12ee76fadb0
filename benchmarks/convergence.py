"""Trains one model on real text in bf16, in FP8 and with a bf16 state, and compares the losses.

Each runs from several seeds. Runs with one seed have the same first weights and batches.
"""

import argparse
import math
import statistics
import sys

import text_run
from cluster import write_figures
from trial import OPTIONS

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
    text_run.add_arguments(parser, sequences=4, steps=300, seeds=8)
    add = parser.add_argument
    add("--lr", help="as for tandem-lm")
    add("--variants", choices=VARIANTS, nargs="+", default=[*VARIANTS], help="bf16 always runs")
    return text_run.parse(parser)


def validation_loss(options: argparse.Namespace, variant: str, seed: int) -> float:
    flags = {"--lr": options.lr, "--seed": seed, "--dtype": "bf16"} | VARIANTS[variant]
    loss = text_run.validation_loss(options, variant, flags)
    if not math.isfinite(loss):
        sys.exit(f"{variant} with seed {seed} has no finite validation loss")
    return loss


def main() -> None:
    options = parse_arguments()
    print(
        f"{text_run.describe(options)}\n"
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
