"""Variants of Tandem's step on CPUs, which take turns inside one job of `probe step-parts`.

Its source is tests/probes/step_parts.cpp, since it uses the library's internals.

A variant is the trial's step, but for its settings:
- plain, recompute, overlap, weight_buffers, share_buffers, micro_batches, by_layer: as the flags
- tiles: if false, the fast layers' products go to the BLAS on every processor
- sequences, length: another batch
- alone: only forward and backward, of a model with no units
- memory: also count the tensors that the step makes
- products: only matrix products, those of the "step" or "large" ones, by a library
"""

import json
import operator
import statistics
import sys
from collections.abc import Callable

from cluster import BIN
from trial import Trial

Settings = dict[str, object]
Rounds = list[dict[str, float]]

MICRO_BATCHES = 8


def in_one_job(trial: Trial, variants: dict[str, Settings], rounds: int) -> dict[str, Rounds]:
    batch = {"sequences": trial.sequences, "length": trial.length}
    request = {
        "model": str(trial.model),
        "threads": trial.threads,
        "rounds": rounds,
        "variants": [batch | settings for settings in variants.values()],
    }
    program = [BIN / "probe", "step-parts", json.dumps(request)]
    output = trial.cluster.run("step-parts", trial.ranks, program)
    return dict(zip(variants, json.loads(output), strict=True))


def median(rounds: Rounds, key: str = "ms") -> float:
    return statistics.median(each[key] for each in rounds)


def paired(first: Rounds, second: Rounds, combine: Callable[[float, float], float]) -> list[float]:
    """Of the two times in each round."""
    return [combine(a["ms"], b["ms"]) for a, b in zip(first, second, strict=True)]


def print_header() -> None:
    print(f"\n{'':27}{'ms':>9}{'step over it':>14}{'(range)':>16}{'page faults':>13}")


def print_row(runs: dict[str, Rounds], name: str) -> None:
    ratios = paired(runs["step"], runs[name], operator.truediv)
    print(
        f"{name:27}{median(runs[name]):9.1f}{statistics.median(ratios):14.3f}"
        f"{f'({min(ratios):.2f} to {max(ratios):.2f})':>16}"
        f"{median(runs[name], 'page_faults'):13.0f}",
        flush=True,
    )


def break_down(trial: Trial, rounds: int) -> dict[str, Rounds]:
    variants: dict[str, Settings] = {
        "step": {},
        "forward and backward alone": {"alone": True},
        "matrix products alone": {"products": "step"},
    }
    large: dict[str, Settings] = {
        f"large products by {library}": {"products": "large", "library": library}
        for library in ("tandem", "blas", "onednn")
    }
    runs = in_one_job(trial, variants | large, rounds)
    print_header()
    for name in variants:
        print_row(runs, name)
    best = max(median(runs[name], "flops") / median(runs[name]) for name in large)
    reached = median(runs["matrix products alone"], "flops") / median(runs["step"])
    print(
        f"the step has {reached / best:.0%} of large products' {best / 1e6:.1f} GFLOP/s", flush=True
    )
    return runs


def alternatives(trial: Trial, rounds: int) -> dict[str, dict[str, Rounds]]:
    """Each holds a model of its own, so all in one job could exhaust the memory."""
    variants: dict[str, Settings] = {
        "with plain layers": {"plain": True},
        "with the BLAS's products": {"tiles": False},
        "with messages": {"share_buffers": False},
        "products alone by the BLAS": {"products": "step", "library": "blas"},
        "products alone by oneDNN": {"products": "step", "library": "onednn"},
    }
    print_header()
    jobs = {}
    for name, settings in variants.items():
        jobs[name] = in_one_job(trial, {"step": {}, name: settings}, rounds)
        print_row(jobs[name], name)
    return jobs


def accumulation(trial: Trial) -> dict[str, Rounds]:
    """Of micro-batches that are each the trial's batch."""
    joined: Settings = {
        "sequences": MICRO_BATCHES * trial.sequences,
        "recompute": True,
        "memory": True,
    }
    variants: dict[str, Settings] = {}
    for layers in ("", "plain, "):
        base = joined | {"plain": bool(layers)}
        variants[layers + "by batch"] = base | {"micro_batches": MICRO_BATCHES}
        variants[layers + "by layer"] = base | {"micro_batches": MICRO_BATCHES, "by_layer": True}
        variants[layers + "joined"] = base
    runs = in_one_job(trial, variants, 1)
    print(f"\n{MICRO_BATCHES} micro-batches of {trial.sequences} x {trial.length}, recomputed")
    print(f"{'':16}{'ms':>9}{'MiB moved':>11}{'MiB of activations':>20}{'gradient norm':>15}")
    for name, (run,) in runs.items():
        print(
            f"{name:16}{run['ms']:9.0f}{run['moved_bytes'] / 2**20:11.0f}"
            f"{run['activation_bytes'] / 2**20:20.1f}{run['grad_norm']:15.6f}"
        )
    norms = [run["grad_norm"] for (run,) in runs.values()]
    if max(norms) > 1.0001 * min(norms):
        sys.exit("the gradient norms differ, so the orders did not do the same work")
    return runs
