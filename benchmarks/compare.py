"""Trains one Llama with Tandem and its PyTorch peers in turns, and prints medians and ratios.

With --fine-tuning it trains LoRA adapters on conversations of uneven length, and the peers are
transformers with peft.
"""

import argparse
import importlib.util
import math
import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import parts
from cluster import BIN, HERE, Cluster, RunFailed, output_file, positive, write_figures
from fine_tuning import fine_tuning
from targets import TARGETS, Verdict, fine_tuning_verdicts, verdicts
from trial import (
    Result,
    Trial,
    batch_shape,
    in_turns,
    median_peak_mib,
    median_step_ms,
    peers_model,
    require_same_work,
    step_range,
)

# "plain" is Tandem with --plain-layers. "compiled" is FSDP2 with torch.compile, and "liger" with
# Liger's kernels.
SYSTEMS = ("tandem", "plain", "fsdp2", "compiled", "liger", "ddp")
CPU_SYSTEMS = ("tandem", "plain", "fsdp2", "compiled", "ddp")
GPU_SYSTEMS = ("tandem", "fsdp2", "compiled")
CPU_CASES = ("1x128", "4x256", "135m:1x512")
# "padded" and "padding-free" are transformers with peft, and "compiled" and "liger" the latter too.
TUNING_SYSTEMS = ("tandem", "plain", "padded", "padding-free", "compiled", "liger")
USUAL_TUNING_SYSTEMS = ("tandem", "padded", "padding-free", "compiled")
TUNING_CASES = {"cpu": ("8x128",), "cuda": ("llama3-1b:16x512", "135m:16x512")}


def case(text: str) -> tuple[str, Path | None, int, int]:
    name, _, shape = text.rpartition(":")
    return text, peers_model(str(HERE / f"{name}.json")) if name else None, *batch_shape(shape)


def choose_systems(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    on_gpus = options.device == "cuda"
    has_liger = on_gpus and importlib.util.find_spec("liger_kernel") is not None
    usual: tuple[str, ...] = GPU_SYSTEMS if on_gpus else CPU_SYSTEMS
    usual = USUAL_TUNING_SYSTEMS if options.fine_tuning else usual
    systems = options.systems or [*usual, *(["liger"] if has_liger else [])]
    options.systems = list(dict.fromkeys(["tandem", *systems]))
    for system in options.systems:
        if system not in (TUNING_SYSTEMS if options.fine_tuning else SYSTEMS):
            rule = "is no peer in" if options.fine_tuning else "needs"
            parser.error(f"--systems {system} {rule} --fine-tuning")
    if "liger" in options.systems and not has_liger:
        parser.error("--systems liger needs --device cuda, and pip install liger-kernel")
    if options.fine_tuning and importlib.util.find_spec("peft") is None:
        parser.error("--fine-tuning needs transformers and peft; run launch/setup --test")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/compare", description=__doc__)
    Cluster.add_arguments(parser)
    add = parser.add_argument
    add("--ranks", type=positive, help="default: one per GPU or slot, or else 2")
    add("--threads", type=positive, help="per rank (default: its share of the cores)")
    add("--model", type=peers_model, default=HERE / "30m.json", help="a Llama's config.json")
    add("--fine-tuning", action="store_true", help="LoRA, against transformers with peft")
    add(
        "--cases",
        type=case,
        nargs="+",
        metavar="[MODEL:]BxT",
        help="sequences x tokens per rank, of --model or of benchmarks/MODEL.json "
        f"(default: {' '.join(CPU_CASES)}; on GPUs {' '.join(TARGETS)}). In "
        "fine-tuning, conversations x their mean length (default: "
        f"{' '.join(TUNING_CASES['cpu'])}; on GPUs {' '.join(TUNING_CASES['cuda'])})",
    )
    add(
        "--systems",
        choices=dict.fromkeys([*SYSTEMS, *TUNING_SYSTEMS]),
        nargs="+",
        help="tandem always runs (default: plain, fsdp2, compiled and ddp; on GPUs fsdp2 and "
        "compiled; in fine-tuning padded, padding-free and compiled. On GPUs liger too, if it is "
        "installed)",
    )
    add("--dtype", choices=["fp32", "bf16"], help="default: fp32; on GPUs bf16")
    add("--rounds", type=positive, default=3)
    add("--steps", type=positive, help="timed in each run (default: 3 to 30; on GPUs 20)")
    add("--times-only", action="store_true", help="neither count tensors nor break the step down")
    add("--peers-keep-memory", action="store_true", help="give PyTorch Tandem's malloc settings")
    add("--json", type=output_file, help="also write every round's figures here")
    options = parser.parse_args()
    options.cluster = cluster = Cluster.of(parser, options)
    options.ranks = options.ranks or cluster.usual_ranks()
    cluster.require_room(parser, options.ranks)
    on_gpus = options.device == "cuda"
    choose_systems(parser, options)
    usual_cases = TARGETS if on_gpus else CPU_CASES
    tuning_cases = TUNING_CASES[options.device]
    options.cases = options.cases or [
        *map(case, tuning_cases if options.fine_tuning else usual_cases)
    ]
    options.dtype = options.dtype or cluster.usual_dtype()
    options.times_only |= options.fine_tuning or (
        on_gpus or options.dtype != "fp32" or bool(options.hostfile) or not (BIN / "probe").exists()
    )
    options.threads = options.threads or cluster.share_of_cores(options.ranks)
    return options


def print_table(title: str, results: dict[str, list[Result]], tensors: dict[str, float]) -> None:
    print(f"\n{title}")
    print(
        f"{'':13}{'step ms':>9}{'(range)':>17}{'Tandem is':>11}{'peak MiB':>10}{'Tandem has':>12}"
        f"{'last loss':>11}" + (f"{'tensors MiB':>13}" if tensors else "")
    )
    for system, runs in results.items():
        median = median_step_ms(runs)
        speed = median / median_step_ms(results["tandem"])
        peak = median_peak_mib(runs)
        memory = median_peak_mib(results["tandem"]) / peak
        print(
            f"{system:13}{median:9.1f}{step_range(runs):>17}{speed:10.2f}x{peak:10.0f}"
            f"{memory:11.2f}x{runs[-1].last_loss or math.nan:11.5f}"
            + (f"{tensors[system]:13.0f}" if tensors else ""),
            flush=True,
        )


def print_targets(by_case: dict[str, list[Verdict]]) -> None:
    if any(by_case.values()):
        print("\ntargets")
    for name, found in by_case.items():
        for each in found:
            outcome = "met" if each.met else "MISSED"
            print(f"{name:19}{each.figure:24}{each.value:8.3f}  {each.target:9}{outcome}")


def run_rounds(trial: Trial, systems: list[str], rounds: int) -> dict[str, list[Result]]:
    """A peer that fails, as for want of memory or a compiler, is reported and left out."""
    results: dict[str, list[Result]] = {system: [] for system in systems}
    for system in in_turns(systems, rounds):
        try:
            if system in results:
                results[system].append(trial.run(system))
        except RunFailed as failure:
            if system == "tandem":
                raise
            print(failure, file=sys.stderr, flush=True)
            del results[system]
    return results


def main() -> None:
    options = parse_arguments()
    import torch  # takes seconds, for which --help and bad flags should not wait

    on_gpus = options.device == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpus else "CPU"
    print(
        f"torch {torch.__version__}, {options.ranks} x {hardware}, "
        f"{options.threads} thread(s) each, {options.dtype}",
        flush=True,
    )
    figures: dict[str, Any] = {}
    all_results: list[dict[str, list[Result]]] = []
    targets: dict[str, list[Verdict]] = {}
    for name, model, sequences, length in options.cases:
        steps = options.steps or (20 if on_gpus else min(max(3, 1536 // (sequences * length)), 30))
        trial = Trial(
            options.cluster,
            model or options.model,
            options.ranks,
            options.threads,
            sequences,
            length,
            steps,
            warm_up_steps=3 if on_gpus else 1,
            peers_keep_memory=options.peers_keep_memory,
            dtype=options.dtype,
        )
        counted = [] if options.times_only else options.systems
        tensors = {system: trial.peak_tensor_mib(system) for system in counted}
        with fine_tuning(trial) if options.fine_tuning else nullcontext(trial) as ready:
            results = run_rounds(ready, options.systems, options.rounds)
            print_table(ready.describe(), results, tensors)
        figures[name] = {system: [*map(asdict, runs)] for system, runs in results.items()}
        if options.fine_tuning:
            targets[name] = fine_tuning_verdicts(results)
        elif on_gpus and options.dtype == "bf16":
            targets[name] = verdicts(name, results, hardware)
        if name in targets:
            figures[name]["targets"] = [*map(asdict, targets[name])]
        write_figures(options.json, figures)
        if not options.times_only:
            figures[name]["tensor_mib"] = tensors
            figures[name]["parts"] = parts.break_down(trial, 2 * options.rounds + steps)
        if not options.times_only and not all_results:  # of the first case only
            figures[name]["alternatives"] = parts.alternatives(trial, options.rounds + steps)
            figures["accumulation"] = parts.accumulation(trial)
        write_figures(options.json, figures)
        all_results.append(results)
    print_targets(targets)
    for results in all_results:
        require_same_work(results.values(), options.dtype)
    if failed := [name for name in options.systems if any(name not in x for x in all_results)]:
        sys.exit(f"the comparison lacks {' and '.join(failed)}, which failed")


if __name__ == "__main__":
    main()
