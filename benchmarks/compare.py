"""Trains one model with Tandem and its PyTorch peers in turns, and prints medians and ratios.

The model is a Llama, or a Qwen3-MoE or Mixtral, whose peers are FSDP2 over transformers' model.
With --fine-tuning it trains LoRA adapters on conversations of uneven length, and the peers are
transformers with peft. A case that ends in +fp8, +offload or +muon gives Tandem that option, and
"without" is Tandem without it. In FP8 the peers are compiled FSDP2 in bf16 and with torchao.
Offloading runs 32 micro-batches a step and Muon 8, and they have no peer.
"""

import argparse
import importlib.util
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import parts
from cluster import BIN, HERE, Cluster, RunFailed, output_file, positive, write_figures
from fine_tuning import fine_tuning
from random_weights import first_weights
from targets import TARGETS, Verdict, fine_tuning_verdicts, verdicts
from trial import (
    OPTIONS,
    Result,
    Trial,
    batch_shape,
    in_turns,
    is_sparse,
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
SPARSE_SYSTEMS = ("tandem", "plain", "fsdp2", "compiled")
CPU_CASES = ("1x128", "4x256", "135m:1x512", "55m-sparse:4x256")
# "padded" and "padding-free" are transformers with peft, and "compiled" and "liger" the latter too.
TUNING_SYSTEMS = ("tandem", "plain", "padded", "padding-free", "compiled", "liger")
USUAL_TUNING_SYSTEMS = ("tandem", "padded", "padding-free", "compiled")
TUNING_CASES = {"cpu": ("8x128",), "cuda": ("llama3-1b:16x512", "135m:16x512")}
OPTION_SYSTEMS = {
    "fp8": ("without", "compiled", "torchao"),
    "offload": ("without",),
    "muon": ("without",),
}
MICRO_BATCHES = {"offload": 32, "muon": 8}


@dataclass(frozen=True)
class Case:
    name: str
    model: Path | None
    sequences: int
    length: int
    option: str | None


def case(text: str) -> Case:
    plain, plus, option = text.partition("+")
    if plus and option not in OPTIONS:
        raise argparse.ArgumentTypeError(f"'{text}' must end in +{' or +'.join(OPTIONS)}")
    name, _, shape = plain.rpartition(":")
    model = peers_model(str(HERE / f"{name}.json")) if name else None
    return Case(text, model, *batch_shape(shape), option or None)


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def choose_systems(
    parser: argparse.ArgumentParser, options: argparse.Namespace, case: Case
) -> list[str]:
    """Of --systems it takes those that can run the case."""
    known: tuple[str, ...] = TUNING_SYSTEMS if options.fine_tuning else SYSTEMS
    if is_sparse(case.model or options.model):
        if options.fine_tuning or case.option == "fp8":
            parser.error(
                f"the model of '{case.name}' is sparse; --fine-tuning and +fp8 take a Llama"
            )
        known = SPARSE_SYSTEMS
    if case.option:
        chosen = options.systems or OPTION_SYSTEMS[case.option]
        systems = ["tandem", *(each for each in OPTION_SYSTEMS[case.option] if each in chosen)]
        if options.systems and "torchao" in systems and not is_installed("torchao"):
            parser.error("--systems torchao needs pip install torchao")
        return systems
    on_gpus = options.device == "cuda"
    has_liger = on_gpus and is_installed("liger_kernel")
    usual: tuple[str, ...] = GPU_SYSTEMS if on_gpus else CPU_SYSTEMS
    usual = USUAL_TUNING_SYSTEMS if options.fine_tuning else usual
    chosen = options.systems or [*usual, *(["liger"] if has_liger else [])]
    if "liger" in chosen and not has_liger:
        parser.error("--systems liger needs --device cuda, and pip install liger-kernel")
    return list(dict.fromkeys(["tandem", *(each for each in chosen if each in known)]))


def choose_cases(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Sets `options.cases` to each case's systems."""
    usual = TARGETS if options.device == "cuda" else CPU_CASES
    cases = options.cases or [
        *map(case, TUNING_CASES[options.device] if options.fine_tuning else usual)
    ]
    if options.fine_tuning and any(each.option for each in cases):
        parser.error("--fine-tuning takes no case with an option")
    if options.dtype == "fp32" and any(each.option == "fp8" for each in options.cases or []):
        parser.error("a case with +fp8 runs in bf16; leave out --dtype fp32")
    cases = [each for each in cases if (options.dtype, each.option) != ("fp32", "fp8")]
    options.cases = {each: choose_systems(parser, options, each) for each in cases}
    if options.expert_size > 1 and not any(
        is_sparse(each.model or options.model) for each in cases
    ):
        parser.error("--expert-size needs a case with a sparse model")
    for system in options.systems or []:
        if any(system in systems for systems in options.cases.values()):
            continue
        if options.fine_tuning:
            parser.error(f"--systems {system} is no peer in --fine-tuning")
        if system in TUNING_SYSTEMS and system not in SYSTEMS:
            parser.error(f"--systems {system} needs --fine-tuning")
        parser.error(f"--systems {system} runs in none of these cases; see --help")
    if options.fine_tuning and not is_installed("peft"):
        parser.error("--fine-tuning needs transformers and peft; run launch/setup --test")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/compare", description=__doc__)
    Cluster.add_arguments(parser)
    add = parser.add_argument
    add("--ranks", type=positive, help="default: one per GPU or slot, or else 2")
    add("--threads", type=positive, help="per rank (default: its share of the cores)")
    add("--model", type=peers_model, default=HERE / "30m.json", help="a config.json")
    add("--expert-size", type=positive, default=1, help="Tandem's, in the sparse cases")
    add("--fine-tuning", action="store_true", help="LoRA, against transformers with peft")
    add(
        "--cases",
        type=case,
        nargs="+",
        metavar="[MODEL:]BxT[+OPTION]",
        help="sequences x tokens per rank, of --model or of benchmarks/MODEL.json "
        f"(default: {' '.join(CPU_CASES)}; on GPUs {' '.join(TARGETS)}). In "
        "fine-tuning, conversations x their mean length (default: "
        f"{' '.join(TUNING_CASES['cpu'])}; on GPUs {' '.join(TUNING_CASES['cuda'])})",
    )
    add(
        "--systems",
        choices=dict.fromkeys([*SYSTEMS, *TUNING_SYSTEMS, *OPTION_SYSTEMS["fp8"]]),
        nargs="+",
        help="tandem always runs (default: plain, fsdp2, compiled and ddp; on GPUs fsdp2 and "
        "compiled; in fine-tuning padded, padding-free and compiled. On GPUs liger too, if it is "
        "installed)",
    )
    add("--dtype", choices=["fp32", "bf16"], help="default: fp32; on GPUs bf16")
    add("--rounds", type=positive, default=3)
    add(
        "--steps",
        type=positive,
        help="timed in each run (default: 3 to 30; on GPUs 20; offloading and Muon 3)",
    )
    add("--times-only", action="store_true", help="neither count tensors nor break the step down")
    add("--emulated", action="store_true", help="run Tandem on the tests' emulated GPU, in bf16")
    add("--peers-keep-memory", action="store_true", help="give PyTorch Tandem's malloc settings")
    add("--json", type=output_file, help="also write every round's figures here")
    options = parser.parse_args()
    options.cluster = cluster = Cluster.of(parser, options)
    options.ranks = cluster.choose_ranks(parser, options.ranks)
    on_gpus = options.device == "cuda"
    if options.emulated and (on_gpus or not (BIN / "tandem-lm-emulated").exists()):
        parser.error("--emulated needs --device cpu, and launch/build tandem-lm-emulated")
    choose_cases(parser, options)
    in_bf16 = options.emulated or any(each.option == "fp8" for each in options.cases)
    options.dtype = options.dtype or ("bf16" if in_bf16 else cluster.usual_dtype())
    options.times_only |= options.emulated or any(each.option for each in options.cases)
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
            print(f"{name:27}{each.figure:24}{each.value:8.3f}  {each.target:9}{outcome}")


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


@contextmanager
def trial_of(options: argparse.Namespace, each: Case) -> Iterator[Trial]:
    on_gpus = options.device == "cuda"
    steps = 20 if on_gpus else min(max(3, 1536 // (each.sequences * each.length)), 30)
    micro_batches = MICRO_BATCHES.get(each.option or "", 1)
    trial = Trial(
        options.cluster,
        each.model or options.model,
        options.ranks,
        options.threads,
        each.sequences,
        each.length,
        options.steps or (3 if micro_batches > 1 else steps),
        warm_up_steps=3 if on_gpus and micro_batches == 1 else 1,
        peers_keep_memory=options.peers_keep_memory,
        dtype=options.dtype,
        option=each.option,
        micro_batches=micro_batches,
        emulated=options.emulated,
    )
    if options.fine_tuning:
        with fine_tuning(trial) as tuning:
            yield tuning
        return
    with first_weights(trial.cluster, trial.model) as weights:
        yield replace(trial, weights=weights, expert_size=options.expert_size if weights else 1)


def main() -> None:
    options = parse_arguments()
    import torch  # takes seconds, for which --help and bad flags should not wait

    on_gpus = options.device == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpus else "CPU"
    hardware += " (Tandem emulates a GPU, so its times say nothing)" if options.emulated else ""
    print(
        f"torch {torch.__version__}, {options.ranks} x {hardware}, "
        f"{options.threads} thread(s) each, {options.dtype}",
        flush=True,
    )
    figures: dict[str, Any] = {}
    all_results: dict[Case, dict[str, list[Result]]] = {}
    targets: dict[str, list[Verdict]] = {}
    failed: list[str] = []
    for each, systems in options.cases.items():
        name = each.name
        with trial_of(options, each) as trial:
            counted = [] if options.times_only else systems
            tensors = {system: trial.peak_tensor_mib(system) for system in counted}
            results = run_rounds(trial, systems, options.rounds)
            print_table(trial.describe(), results, tensors)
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
        breaks_down = not options.times_only and not is_sparse(trial.model)
        if breaks_down:
            figures[name]["parts"] = parts.break_down(trial, 2 * options.rounds + trial.steps)
        if breaks_down and not all_results:  # of the first case only
            figures[name]["alternatives"] = parts.alternatives(trial, options.rounds + trial.steps)
            figures["accumulation"] = parts.accumulation(trial)
        write_figures(options.json, figures)
        all_results[each] = results
        failed += [system for system in systems if system not in [*results, *failed]]
    print_targets(targets)
    for each, results in all_results.items():
        require_same_work(results.values(), options.dtype, same_optimizer=each.option != "muon")
    if failed:
        sys.exit(f"the comparison lacks {' and '.join(failed)}, which failed")


if __name__ == "__main__":
    main()
