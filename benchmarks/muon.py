"""Trains one model on real text with AdamW and with Muon, and says how many steps Muon saves.

Each optimizer's learning rate is doubled or halved from --lr, on the first seed, until both
neighbours are worse. Muon then runs shorter and shorter schedules at its rate, each with its own
warm-up and decay, until it no longer reaches AdamW's validation loss. Losses are means over the
seeds, and the steps that Muon needs are interpolated between its last two runs.
"""

import argparse
import functools
import math
import statistics
import sys
from collections.abc import Callable
from typing import Any

import text_run
from cluster import write_figures

SHARES_OF_STEPS = (1, 0.8, 0.6, 0.4, 0.2)
MOST_DOUBLINGS = 8


def best_rate(loss_at: Callable[[float], float], start: float) -> float:
    rate = start
    for _ in range(MOST_DOUBLINGS + 1):
        best = min((rate, rate / 2, rate * 2), key=loss_at)
        if best == rate and math.isfinite(loss_at(rate)):
            return rate
        rate = best
    sys.exit(f"no learning rate near {start:g} has a finite loss and worse neighbours; change --lr")


def steps_to_reach(target: float, losses: dict[int, float]) -> float | None:
    """Nothing unless the losses, by steps, lie on both sides of the target."""
    reached = [steps for steps, loss in losses.items() if loss <= target]
    fewer = [steps for steps in losses if reached and steps < min(reached)]
    if not fewer:
        return None
    short, long = max(fewer), min(reached)
    return long - (long - short) * (target - losses[long]) / (losses[short] - losses[long])


def conclusion(target: float, losses: dict[int, float]) -> str:
    steps = max(losses)
    if losses[steps] > target:
        return f"Muon saves no steps: after {steps} its loss is above AdamW's"
    needed = steps_to_reach(target, losses)
    if needed is None:
        return f"Muon reaches AdamW's loss in {min(losses)} of {steps} steps, or fewer"
    return (
        f"Muon reaches AdamW's loss in about {needed:.0f} of {steps} steps, "
        f"and so saves {1 - needed / steps:.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks/muon", description=__doc__)
    text_run.add_arguments(parser, sequences=16, steps=600, seeds=3)
    parser.add_argument("--lr", type=float, default=0.01, help="where the search starts (0.01)")
    options = text_run.parse(parser)
    if not 0 < options.lr < math.inf:
        parser.error(f"--lr is {options.lr}; use a number above 0")
    print(f"{text_run.describe(options)}\n{'':7}{'lr':>9}{'steps':>7}{'seed':>6}{'loss':>9}")
    runs: list[dict[str, Any]] = []

    @functools.cache
    def loss_of(optimizer: str, steps: int, seed: int, lr: float) -> float:
        settings = {"optimizer": optimizer, "lr": lr, "steps": steps, "seed": seed}
        flags = {f"--{name}": value for name, value in settings.items()}
        loss = text_run.validation_loss(options, optimizer, flags)
        print(f"{optimizer:7}{lr:9g}{steps:7}{seed:6}{loss:9.4f}", flush=True)
        runs.append(settings | {"loss": loss if math.isfinite(loss) else None})
        write_figures(options.json, {"runs": runs})
        return loss

    rates = {
        optimizer: best_rate(functools.partial(loss_of, optimizer, options.steps, 0), options.lr)
        for optimizer in ("adamw", "muon")
    }

    def mean_loss(optimizer: str, steps: int) -> float:
        seeds = range(options.seeds)
        return statistics.fmean(loss_of(optimizer, steps, seed, rates[optimizer]) for seed in seeds)

    target = mean_loss("adamw", options.steps)
    losses = {}
    for share in SHARES_OF_STEPS:
        steps = math.ceil(share * options.steps)
        losses[steps] = mean_loss("muon", steps)
        if losses[steps] > target:
            break
    print(f"\nAdamW at {rates['adamw']:g}: {target:.4f} after {options.steps} steps")
    for steps, loss in losses.items():
        print(f"Muon at {rates['muon']:g}: {loss:.4f} after {steps} steps")
    print(conclusion(target, losses))
    needed = steps_to_reach(target, losses)
    write_figures(options.json, {"runs": runs, "rates": rates, "muon_steps": needed})


if __name__ == "__main__":
    main()
