"""Trains one model with Tandem and FSDP2 on more and more ranks.

Weak scaling keeps a rank's batch. Strong scaling keeps the global batch: that of the most ranks.
FSDP2 does not run with --context-size, --aux-loss or Muon, since it would not do the same work.
"""

import argparse
import importlib.util
import math
from dataclasses import asdict, dataclass
from pathlib import Path

from cluster import HERE, Cluster, output_file, positive, write_figures
from random_weights import first_weights
from trial import (
    Result,
    Trial,
    batch_shape,
    in_turns,
    is_sparse,
    median_step_ms,
    peers_model,
    require_same_work,
    step_range,
)

SYSTEMS = {"tandem": "Tandem", "fsdp2": "FSDP2"}
MODES = ("strong", "weak")


@dataclass
class Point:
    mode: str
    system: str
    ranks: int
    global_batch: int
    step_ms: float
    tokens_per_s: float
    # Tokens per second and rank, over those of the same system on the fewest ranks.
    efficiency: float
    rounds: list[Result]


def choose_ranks(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[int]:
    slots = sum(options.cluster.slots())
    halves = [slots >> shift for shift in range(slots.bit_length()) if slots % (1 << shift) == 0]
    least = math.lcm(options.expert_size, options.context_size)
    counts = sorted(set(options.ranks or [each for each in halves if each % least == 0] or [least]))
    for ranks in counts:
        if ranks % least != 0:
            parser.error(
                f"--expert-size and --context-size must divide the ranks, but --ranks has {ranks}; "
                f"use multiples of {least}"
            )
    options.cluster.require_room(parser, counts[-1])
    batch = counts[-1] // options.context_size * options.batch[0]
    for ranks in counts if "strong" in options.modes else ():
        if batch % (ranks // options.context_size) != 0:
            parser.error(
                f"{ranks} ranks cannot share {batch} sequences evenly; "
                "change --ranks or --batch, or pass --modes weak"
            )
    return counts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/scaling", description=__doc__)
    Cluster.add_arguments(parser)
    add = parser.add_argument
    add("--ranks", type=positive, nargs="+", help="default: all cores, GPUs or slots, half, ...")
    add("--modes", choices=MODES, nargs="+", default=MODES)
    add("--threads", type=positive, help="per rank (default: its share of the cores at most ranks)")
    add("--model", type=peers_model, default=HERE / "30m.json", help="a config.json")
    add(
        "--batch",
        type=batch_shape,
        default=(1, 256),
        metavar="BxT",
        help="per rank, or per --context-size ranks (1x256)",
    )
    add("--expert-size", type=positive, default=1, help="Tandem's; FSDP2 shards all experts")
    add("--context-size", type=positive, default=1, help="as for tandem-lm")
    add("--aux-loss", type=float, default=0, help="as for tandem-lm, but 0 by default")
    add("--optimizer", choices=["adamw", "muon"], default="adamw")
    add("--rounds", type=positive, default=3)
    add("--steps", type=positive, default=6, help="timed in each run, after 2 more")
    add("--json", type=output_file, help="write every round's figures here")
    add("--plot", type=output_file, help="draw them here, as .png, .svg or .pdf")
    options = parser.parse_args()
    options.cluster = Cluster.of(parser, options)
    if (options.expert_size > 1 or options.aux_loss) and not is_sparse(options.model):
        parser.error("--expert-size and --aux-loss need a sparse --model, such as 55m-sparse.json")
    options.ranks = choose_ranks(parser, options)
    is_alone = options.context_size > 1 or options.aux_loss or options.optimizer == "muon"
    options.systems = ["tandem"] if is_alone else [*SYSTEMS]
    if options.plot and options.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot is '{options.plot}'; end it in .png, .svg or .pdf")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib, which launch/setup --test installs")
    options.threads = options.threads or options.cluster.share_of_cores(options.ranks[-1])
    return options


def measure(options: argparse.Namespace, weights: Path | None) -> list[Point]:
    sequences, length = options.batch
    batches = {
        (mode, ranks): sequences
        * (options.ranks[-1] if mode == "strong" else ranks)
        // options.context_size
        for mode in options.modes
        for ranks in options.ranks
    }
    # The two modes share their last run.
    results: dict[tuple[str, int, int], list[Result]] = {
        (system, ranks, batch): []
        for (_, ranks), batch in batches.items()
        for system in options.systems
    }
    for system, ranks, batch in in_turns(list(results), options.rounds):
        trial = Trial(
            options.cluster,
            options.model,
            ranks,
            options.threads,
            batch * options.context_size // ranks,
            length,
            options.steps,
            option="muon" if options.optimizer == "muon" else None,
            weights=weights,
            expert_size=options.expert_size,
            context_size=options.context_size,
            aux_loss=options.aux_loss,
        )
        results[system, ranks, batch].append(trial.run(system))

    points = []
    at_fewest: dict[tuple[str, str], float] = {}
    for (mode, ranks), batch in batches.items():
        for system in options.systems:
            runs = results[system, ranks, batch]
            step_ms = median_step_ms(runs)
            rate = 1000 * batch * length / step_ms
            efficiency = rate / ranks / at_fewest.setdefault((mode, system), rate / ranks)
            points.append(Point(mode, system, ranks, batch, step_ms, rate, efficiency, runs))
    return points


def print_table(mode: str, points: list[Point]) -> None:
    print(f"\n{mode} scaling")
    print(
        f"{'ranks':>5}{'batch':>7}  {'':7}{'step ms':>9}{'(range)':>17}{'tokens/s':>10}"
        f"{'efficiency':>12}{'Tandem is':>11}{'peak MiB':>10}"
    )
    ours = {each.ranks: each.step_ms for each in points if each.system == "tandem"}
    for each in points:
        print(
            f"{each.ranks:5}{each.global_batch:7}  {each.system:7}{each.step_ms:9.1f}"
            f"{step_range(each.rounds):>17}{each.tokens_per_s:10.0f}{each.efficiency:12.0%}"
            f"{each.step_ms / ours[each.ranks]:10.2f}x{each.rounds[-1].peak_mib:10.0f}"
        )


def plot(by_mode: dict[str, list[Point]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(by_mode), 4.2), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    for column, (mode, points) in enumerate(by_mode.items(), 1):
        axes = figure.add_subplot(1, len(by_mode), column)
        for system in dict.fromkeys(each.system for each in points):
            name = SYSTEMS[system]
            own = [each for each in points if each.system == system]
            ranks = [each.ranks for each in own]
            (line,) = axes.plot(ranks, [each.tokens_per_s for each in own], "o-", label=name)
            linear = [each.tokens_per_s / each.efficiency for each in own]
            axes.plot(ranks, linear, ":", color=line.get_color(), label=f"{name}, if linear")
        axes.set(title=f"{mode.capitalize()} scaling", xlabel="ranks", ylabel="tokens per second")
        axes.set(xticks=ranks, ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)


def main() -> None:
    options = parse_arguments()
    title = (
        f"{options.model.name}, sequences of {options.batch[1]} tokens, "
        f"{options.cluster.describe()}, {options.threads} thread(s) a rank"
    )
    usual = {"expert_size": 1, "context_size": 1, "aux_loss": 0, "optimizer": "adamw"}
    for name, default in usual.items():
        if (value := getattr(options, name)) != default:
            title += f", --{name.replace('_', '-')} {value}"
    print(title, flush=True)
    with first_weights(options.cluster, options.model) as weights:
        points = measure(options, weights)
    by_mode = {mode: [each for each in points if each.mode == mode] for mode in options.modes}
    for mode, its_points in by_mode.items():
        print_table(mode, its_points)
    write_figures(options.json, {"setting": title, "points": [*map(asdict, points)]})
    if options.plot:
        plot(by_mode, title, options.plot)
    for batch in {each.global_batch for each in points}:
        same = (each.rounds for each in points if each.global_batch == batch)
        require_same_work(same, options.cluster.usual_dtype())


if __name__ == "__main__":
    main()
