"""Tandem's targets: in each case of a comparison on GPUs, and in fine-tuning on any device."""

from dataclasses import dataclass

from trial import OURS, Result, median_peak_mib, median_step_ms


@dataclass(frozen=True)
class Target:
    # These two are over compiled FSDP2's in the same run.
    least_speed: float | None = None
    most_memory: float | None = None
    most_ms_on_h200: float | None = None


TARGETS = {
    "llama3-1b:4x2048": Target(least_speed=1.15, most_memory=1.0),
    "quarter-8b:2x4096": Target(least_speed=1.08, most_memory=1.15),
    "135m:16x1024": Target(most_ms_on_h200=50),
    "135m:2x512": Target(most_ms_on_h200=30),
}
LEAST_FINE_TUNING_SPEED = 1.3


@dataclass(frozen=True)
class Verdict:
    figure: str
    value: float
    target: str
    met: bool


def verdicts(case: str, results: dict[str, list[Result]], gpu: str) -> list[Verdict]:
    """Of the targets that these results can decide."""
    target = TARGETS.get(case, Target())
    ours, theirs = results["tandem"], results.get("compiled")
    found = []
    if theirs and (least := target.least_speed):
        speed = median_step_ms(theirs) / median_step_ms(ours)
        found.append(Verdict("speed over compiled", speed, f">= {least}", speed >= least))
    if theirs and (most := target.most_memory):
        memory = median_peak_mib(ours) / median_peak_mib(theirs)
        found.append(Verdict("peak over compiled", memory, f"<= {most}", memory <= most))
    if "H200" in gpu and (most := target.most_ms_on_h200):
        step_ms = median_step_ms(ours)
        found.append(Verdict("step ms", step_ms, f"<= {most}", step_ms <= most))
    return found


def fine_tuning_verdicts(results: dict[str, list[Result]]) -> list[Verdict]:
    """The target holds against each peer, and so against the fastest."""
    least = LEAST_FINE_TUNING_SPEED
    ours = median_step_ms(results["tandem"])
    speeds = {name: median_step_ms(runs) / ours for name, runs in results.items()}
    return [
        Verdict(f"speed over {name}", speed, f">= {least}", speed >= least)
        for name, speed in speeds.items()
        if name not in OURS
    ]
