"""Trains one Llama with Tandem, FSDP2 and DDP in turns, and prints medians and ratios."""

import argparse
import json
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any

import parts
import torch
from cluster import BIN, HERE, Cluster, output_file, positive
from trial import (
    Result,
    Trial,
    batch_shape,
    in_turns,
    median_step_ms,
    peers_model,
    require_same_work,
    step_range,
)

# "plain" is Tandem with --plain-layers, and "compiled" FSDP2 with torch.compile.
SYSTEMS = ("tandem", "plain", "fsdp2", "compiled", "ddp")


def case(text: str) -> tuple[str, Path | None, int, int]:
    name, _, shape = text.rpartition(":")
    return text, peers_model(str(HERE / f"{name}.json")) if name else None, *batch_shape(shape)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/compare", description=__doc__)
    Cluster.add_arguments(parser)
    add = parser.add_argument
    add("--ranks", type=positive, help="default: one per GPU or slot, or else 2")
    add("--threads", type=positive, help="per rank (default: its share of the cores)")
    add("--model", type=peers_model, default=HERE / "30m.json", help="a Llama's config.json")
    add(
        "--cases",
        type=case,
        nargs="+",
        default=[case("1x128"), case("4x256"), case("135m:1x512")],
        metavar="[MODEL:]BxT",
        help="sequences x tokens per rank, of --model or of benchmarks/MODEL.json "
        "(default: 1x128 4x256 135m:1x512)",
    )
    add("--systems", choices=SYSTEMS, nargs="+", default=SYSTEMS, help="tandem always runs")
    add("--rounds", type=positive, default=3)
    add("--steps", type=positive, help="timed in each run, after 1 more (default: 3 to 30)")
    add("--times-only", action="store_true", help="neither count tensors nor break the step down")
    add("--peers-keep-memory", action="store_true", help="give PyTorch Tandem's malloc settings")
    add("--json", type=output_file, help="also write every round's figures here")
    options = parser.parse_args()
    options.cluster = cluster = Cluster.of(parser, options)
    if options.ranks is None:
        options.ranks = sum(cluster.slots()) if options.device == "cuda" or options.hostfile else 2
    cluster.require_room(parser, options.ranks)
    options.systems = list(dict.fromkeys(["tandem", *options.systems]))
    options.times_only |= (
        options.device == "cuda" or bool(options.hostfile) or not (BIN / "step-parts").exists()
    )
    options.threads = options.threads or cluster.share_of_cores(options.ranks)
    return options


def print_table(title: str, results: dict[str, list[Result]], tensors: dict[str, float]) -> None:
    print(f"\n{title}")
    print(
        f"{'':8}{'step ms':>9}{'(range)':>17}{'Tandem is':>11}{'peak MiB':>10}{'last loss':>11}"
        + (f"{'tensors MiB':>13}" if tensors else "")
    )
    for system, runs in results.items():
        median = median_step_ms(runs)
        speed = median / median_step_ms(results["tandem"])
        peak = statistics.median(each.peak_mib for each in runs)
        print(
            f"{system:8}{median:9.1f}{step_range(runs):>17}{speed:10.2f}x{peak:10.0f}"
            f"{runs[-1].last_loss:11.5f}" + (f"{tensors[system]:13.0f}" if tensors else ""),
            flush=True,
        )


def main() -> None:
    options = parse_arguments()
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(
        f"torch {torch.__version__}, {options.ranks} x {hardware}, {options.threads} thread(s) each"
    )
    figures: dict[str, Any] = {}
    all_results: list[dict[str, list[Result]]] = []

    def save() -> None:
        if options.json:
            options.json.write_text(json.dumps(figures, indent=2) + "\n")

    for name, model, sequences, length in options.cases:
        steps = options.steps or (
            30 if options.device == "cuda" else min(max(3, 1536 // (sequences * length)), 30)
        )
        trial = Trial(
            options.cluster,
            model or options.model,
            options.ranks,
            options.threads,
            sequences,
            length,
            steps,
            warm_up_steps=1,
            peers_keep_memory=options.peers_keep_memory,
        )
        counted = [] if options.times_only else options.systems
        tensors = {system: trial.peak_tensor_mib(system) for system in counted}
        results: dict[str, list[Result]] = {system: [] for system in options.systems}
        for system in in_turns(options.systems, options.rounds):
            results[system].append(trial.run(system))
        print_table(f"{trial.model.stem}, {sequences} x {length} tokens per rank", results, tensors)
        figures[name] = {system: [*map(asdict, runs)] for system, runs in results.items()}
        save()
        if not options.times_only:
            figures[name]["tensor_mib"] = tensors
            figures[name]["parts"] = parts.break_down(trial, 2 * options.rounds + steps)
        if not options.times_only and not all_results:  # of the first case only
            figures[name]["alternatives"] = parts.alternatives(trial, options.rounds + steps)
            figures["accumulation"] = parts.accumulation(trial)
        save()
        all_results.append(results)
    for results in all_results:
        require_same_work(results.values(), options.device)


if __name__ == "__main__":
    main()
