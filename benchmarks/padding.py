"""Trains one Llama on full rows and on conversations of uneven length in turns, and compares.

The rows are as many as the conversations, and have their mean length. Every target counts. The
conversations run packed into one row, and again padded to the longest.
"""

import argparse
import statistics
from dataclasses import asdict
from typing import Any

from cluster import HERE, Cluster, output_file, positive, write_figures
from conversations import ConversationTrial
from trial import (
    Result,
    Trial,
    batch_shape,
    in_turns,
    median_step_ms,
    peers_llama,
    require_same_work,
    step_range,
)

LEAST_SPEED = 0.85
FULL, PACKED, PADDED = "full rows", "packed", "padded"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/padding", description=__doc__)
    Cluster.add_arguments(parser)
    add = parser.add_argument
    add("--ranks", type=positive, help="default: one per GPU or slot, or else 2")
    add("--threads", type=positive, help="per rank (default: its share of the cores)")
    add("--model", type=peers_llama, help="a Llama's config.json (default: 30m; on GPUs llama3-1b)")
    add("--batch", type=batch_shape, metavar="BxT", help="per rank (8x128; on GPUs 16x512)")
    add("--dtype", choices=["fp32", "bf16"], help="default: fp32; on GPUs bf16")
    add("--rounds", type=positive, default=3)
    add("--steps", type=positive, help="timed in each run (default: 4; on GPUs 20)")
    add("--json", type=output_file, help="also write every round's figures here")
    options = parser.parse_args()
    options.cluster = cluster = Cluster.of(parser, options)
    options.ranks = cluster.choose_ranks(parser, options.ranks)
    return options


def full_rows(options: argparse.Namespace) -> Trial:
    on_gpus = options.device == "cuda"
    sequences, length = options.batch or ((16, 512) if on_gpus else (8, 128))
    return Trial(
        options.cluster,
        options.model or HERE / ("llama3-1b.json" if on_gpus else "30m.json"),
        options.ranks,
        options.threads or options.cluster.share_of_cores(options.ranks),
        sequences,
        length,
        options.steps or (20 if on_gpus else 4),
        warm_up_steps=3 if on_gpus else 1,
        dtype=options.dtype,
    )


def main() -> None:
    options = parse_arguments()
    full = full_rows(options)
    uneven = ConversationTrial(**vars(full))
    dtype = full.dtype or full.cluster.usual_dtype()
    print(
        f"{full.describe()}, {full.ranks} x {full.threads} thread(s), {full.cluster.describe()}, "
        f"{dtype}; conversations of {min(uneven.lengths())} to {max(uneven.lengths())} tokens",
        flush=True,
    )
    trials = {FULL: full, PACKED: uneven, PADDED: uneven}
    results: dict[str, list[Result]] = {name: [] for name in trials}
    for name in in_turns(list(trials), options.rounds):
        results[name].append(trials[name].run("tandem", *(["--no-packing"] * (name == PADDED))))

    rates = {
        name: 1000 * trials[name].tokens_per_step() / median_step_ms(runs)
        for name, runs in results.items()
    }
    figures: dict[str, Any] = {}
    print(f"{'':10}{'step ms':>9}{'(range)':>17}{'tokens/s':>10}{'of full':>9}{'padding':>9}")
    for name, runs in results.items():
        speed = rates[name] / rates[FULL]
        padding = statistics.mean(each.padding or 0 for each in runs)
        print(
            f"{name:10}{median_step_ms(runs):9.1f}{step_range(runs):>17}{rates[name]:10.0f}"
            f"{speed:8.2f}x{padding:9.3f}"
        )
        figures[name] = {"tokens_per_s": rates[name], "speed": speed, "runs": [*map(asdict, runs)]}
    speed = figures[PACKED]["speed"]
    outcome = "met" if speed >= LEAST_SPEED else "MISSED"
    print(f"\ntarget: packed over full rows {speed:.3f} >= {LEAST_SPEED}  {outcome}")
    write_figures(options.json, figures)
    require_same_work([results[PACKED], results[PADDED]], dtype)


if __name__ == "__main__":
    main()
