"""Tandem's targets: in each case of a comparison on GPUs, and in fine-tuning on any device."""

from dataclasses import dataclass, field

from trial import OURS, Result, median_peak_mib, median_step_ms


@dataclass(frozen=True)
class Target:
    # Over each of these systems in the same run.
    least_speed: dict[str, float] = field(default_factory=dict)
    # Over compiled FSDP2's.
    most_memory: float | None = None
    # Over Tandem's without the case's option.
    most_time: float | None = None
    most_ms_on_h200: float | None = None


TARGETS = {
    "llama3-1b:4x2048": Target({"compiled": 1.15}, most_memory=1.0),
    "quarter-8b:2x4096": Target({"compiled": 1.08}, most_memory=1.15),
    "135m:16x1024": Target(most_ms_on_h200=50),
    "135m:2x512": Target(most_ms_on_h200=30),
    "quarter-8b:2x4096+fp8": Target({"compiled": 1.45, "torchao": 1.15}),
    "quarter-8b:2x4096+offload": Target({"without": 0.9}),
    "twelfth-30b-a3b:4x4096": Target({"fsdp2": 1.3, "compiled": 1.3}),
    "llama3-1b:4x2048+muon": Target(most_time=1.05),
}
LEAST_FINE_TUNING_SPEED = 1.3


@dataclass(frozen=True)
class Verdict:
    figure: str
    value: float
    target: str
    met: bool


def speed_verdict(results: dict[str, list[Result]], system: str, least: float) -> Verdict:
    speed = median_step_ms(results[system]) / median_step_ms(results["tandem"])
    return Verdict(f"speed over {system}", speed, f">= {least}", speed >= least)


def verdicts(case: str, results: dict[str, list[Result]], gpu: str) -> list[Verdict]:
    """Of the targets that these results can decide."""
    target = TARGETS.get(case, Target())
    ours, theirs = results["tandem"], results.get("compiled")
    speeds = target.least_speed
    found = [speed_verdict(results, name, speeds[name]) for name in speeds if name in results]
    if theirs and (most := target.most_memory):
        memory = median_peak_mib(ours) / median_peak_mib(theirs)
        found.append(Verdict("peak over compiled", memory, f"<= {most}", memory <= most))
    if "without" in results and (most := target.most_time):
        time = median_step_ms(ours) / median_step_ms(results["without"])
        found.append(Verdict("time over without", time, f"<= {most}", time <= most))
    if "H200" in gpu and (most := target.most_ms_on_h200):
        step_ms = median_step_ms(ours)
        found.append(Verdict("step ms", step_ms, f"<= {most}", step_ms <= most))
    return found


def fine_tuning_verdicts(results: dict[str, list[Result]]) -> list[Verdict]:
    """The target holds against each peer, and so against the fastest."""
    peers = [name for name in results if name not in OURS]
    return [speed_verdict(results, name, LEAST_FINE_TUNING_SPEED) for name in peers]
