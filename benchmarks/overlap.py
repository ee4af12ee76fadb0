"""Trains a Llama over the two hosts of benchmarks/link, and says how much communication is hidden.

That share is (the step without overlap - the step with it) / communication alone. All three
take turns inside one job, since the machine's speed drifts from one job to the next.
"""

import argparse
import json
import statistics
import sys
from dataclasses import asdict, replace
from typing import Any

from cluster import BIN, HERE, Cluster, output_file, output_of, positive, write_figures
from parts import Rounds, Settings, in_one_job, median, paired
from trial import Trial, batch_shape, peers_llama, require_same_work

import collectives

RANKS = 2
NO_OVERLAP = "no overlap"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/overlap", description=__doc__)
    add = parser.add_argument
    add("--model", type=peers_llama, default=HERE / "81m.json", help="a Llama's config.json")
    add("--batch", type=batch_shape, default=(4, 256), metavar="BxT", help="per rank (4x256)")
    add("--threads", type=positive, default=1, help="per rank")
    add("--share", type=float, default=0.7, help="communication over compute, to choose the rate")
    add("--link", type=positive, metavar="MBIT_PER_S", help="take this rate instead")
    add("--weight-buffers", type=positive, nargs="+", default=[2], metavar="N")
    add("--no-peer", action="store_true", help="leave FSDP2 out")
    add("--rounds", type=positive, default=5)
    add("--json", type=output_file, help="also write every round's figures here")
    options = parser.parse_args()
    if not 0.01 <= options.share <= 100:
        parser.error(f"--share is {options.share:g}; use 0.01 to 100")
    if min(options.weight_buffers) < 2:
        parser.error("--weight-buffers has 1; use 2 or more")
    return options


def plan(trial: Trial, *flags: object) -> Any:
    job = ["--model", trial.model, "--ranks", RANKS, "--ranks-per-node", 1]
    batch = ["--seq-len", trial.length, "--micro-batch", trial.sequences]
    command = [BIN / "tandem", "plan", "--json", *job, *batch, *flags]
    return json.loads(output_of("tandem plan", command))


def choose_rate(trial: Trial, share: float) -> int:
    compute_ms = median(in_one_job(trial, {"compute": {"alone": True}}, 2)["compute"])
    needed = plan(trial)["sent_bytes"]["total"] / (share * compute_ms / 1000)
    # The limit counts TCP's headers too: 1514 bytes for each 1448 of data.
    return max(1, int(needed * 8 / 1e6 * 1514 / 1448))


def spread(values: list[float], form: str) -> str:
    return f"({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    options = parse_arguments()
    sequences, length = options.batch
    trial = Trial(Cluster(), options.model, RANKS, options.threads, sequences, length, 3, 1)
    rate = options.link or choose_rate(trial, options.share)
    trial = replace(trial, cluster=Cluster(link_mbit=rate))

    variants: dict[str, Settings] = {
        "compute": {"alone": True},
        # A step's communication is the same for any batch, and one token hides next to nothing.
        "communication": {"overlap": False, "sequences": 1, "length": 1},
        NO_OVERLAP: {"overlap": False},
    }
    flags: dict[str, list[object]] = {NO_OVERLAP: ["--no-overlap"]}
    for count in options.weight_buffers:
        variants[f"{count} buffers"] = {"weight_buffers": count}
        flags[f"{count} buffers"] = ["--weight-buffers", count]
    runs: dict[str, Rounds] = in_one_job(trial, variants, options.rounds)

    compute_ms, alone_ms = median(runs["compute"]), median(runs["communication"], "waiting_ms")
    tenth_of_a_second = max(2**20, RANKS * rate * 12_500)
    gather = collectives.measure(trial.cluster, RANKS, [tenth_of_a_second], 0)[0]
    operations = plan(trial)["computed_flops"]
    flops = operations / (compute_ms / 1000)
    # The planner has no term for these on CPUs, so they go into the rate that it is given.
    update_ms = median(runs["communication"]) - alone_ms
    tcp_ms = alone_ms * gather.core_seconds / gather.seconds
    print(
        f"compute alone {compute_ms:.0f} ms ({flops / 1e9:.1f} GFLOP/s a rank)\n"
        f"communication alone {alone_ms:.0f} ms, {alone_ms / compute_ms:.0%} of that, "
        f"at {rate} Mbit/s (a gather gets {gather.bus_bytes_per_s / 1e6:.1f} MB/s)\n"
        f"the update takes {update_ms:.0f} ms, and TCP {tcp_ms:.0f} ms of the rank's core\n\n"
        f"{'':11}{'step ms':>9}{'(range)':>19}{'waiting ms':>12}{'hidden':>8}{'(range)':>17}"
        f"{'predicted ms':>14}{'off by':>8}"
    )
    predicted, hidden = {}, {}
    for name, own in flags.items():
        busy_ms = compute_ms + update_ms + (0 if name == NO_OVERLAP else tcp_ms)
        measured = ["--flops", 1000 * operations / busy_ms]
        measured += ["--inter-bandwidth", gather.bus_bytes_per_s]
        predicted[name] = 1000 * plan(trial, *measured, *own)["step_seconds"]
        shares = paired(runs[NO_OVERLAP], runs[name], lambda off, on: (off - on) / alone_ms)
        hidden[name] = statistics.median(shares)
        step_ms = median(runs[name])
        print(
            f"{name:11}{step_ms:9.0f}{spread([each['ms'] for each in runs[name]], '.0f'):>19}"
            f"{median(runs[name], 'waiting_ms'):12.0f}{hidden[name]:8.0%}"
            f"{spread(shares, '.0%'):>17}"
            f"{predicted[name]:14.0f}{predicted[name] / step_ms - 1:+8.0%}",
            flush=True,
        )

    jobs = {} if options.no_peer else {name: trial.run(name) for name in ("tandem", "fsdp2")}
    if jobs:
        ours, theirs = (each.step_ms for each in jobs.values())
        print(f"\ntandem-lm {ours:.0f} ms, FSDP2 {theirs:.0f} ms: {theirs / ours:.2f}x as fast")
    figures = {
        "link_mbit": rate,
        "compute_ms": compute_ms,
        "communication_ms": alone_ms,
        "flops": flops,
        "bytes_per_s": gather.bus_bytes_per_s,
        "hidden": hidden,
        "predicted_ms": predicted,
        "runs": runs,
        "jobs": {name: asdict(result) for name, result in jobs.items()},
    }
    write_figures(options.json, figures)
    if len({runs[name][-1]["loss"] for name in flags}) > 1:
        sys.exit("the last losses differ, so overlap changed the result")
    require_same_work([list(jobs.values())], "fp32")


if __name__ == "__main__":
    main()
