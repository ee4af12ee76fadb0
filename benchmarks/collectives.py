"""Times the engine's gather, reduce and all-reduce by the size of the whole buffer."""

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from cluster import BIN, Cluster, output_file, positive, write_figures

UNITS = {"G": 2**30, "M": 2**20, "K": 2**10, "": 1}


@dataclass
class Timing:
    collective: str
    bytes: int
    seconds: float
    core_seconds: float
    # What a rank must send, per second: the figure to hold against a link's rate.
    bus_bytes_per_s: float


def size(text: str) -> int:
    found = re.fullmatch(r"([1-9][0-9]*)([KMG]?)", text.upper())
    if not found or int(found[1]) * UNITS[found[2]] > 2**34:
        raise argparse.ArgumentTypeError(f"'{text}' is not a size up to 16G, such as 64K or 16M")
    return int(found[1]) * UNITS[found[2]]


def as_size(count: int) -> str:
    unit = next(unit for unit, factor in UNITS.items() if count >= 0.99 * factor)
    return f"{count / UNITS[unit]:.4g} {unit + 'i' if unit else ''}B"


def measure(cluster: Cluster, ranks: int, sizes: Sequence[int], seconds: float) -> list[Timing]:
    program = [BIN / "probe", "collective-times", cluster.device, seconds, *sizes]
    timings = []
    for text in cluster.run("collective-times", ranks, program).splitlines():
        if text.startswith("{"):  # NCCL logs to the standard output too
            line = json.loads(text)
            passes = 2 if line["collective"] == "all-reduce" else 1
            sent = passes * line["bytes"] * (ranks - 1) / ranks
            timings.append(Timing(**line, bus_bytes_per_s=sent / line["seconds"]))
    return timings


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks/collectives", description=__doc__)
    Cluster.add_arguments(parser)
    add = parser.add_argument
    add("--ranks", type=positive, help="default: one per GPU or slot, or else 2")
    sizes = [2**power for power in range(10, 27, 2)]
    add("--sizes", type=size, nargs="+", default=sizes, help="default: 1K 4K ... 64M")
    add("--seconds", type=float, default=0.5, help="to spend on each figure")
    add("--json", type=output_file, help="also write the figures here")
    options = parser.parse_args()
    cluster = Cluster.of(parser, options)
    ranks = cluster.choose_ranks(parser, options.ranks)
    if ranks < 2:
        parser.error("one rank sends nothing; pass --ranks 2 or more")

    timings = measure(cluster, ranks, options.sizes, options.seconds)
    print(f"{ranks} ranks, {cluster.describe()}")
    for collective in dict.fromkeys(each.collective for each in timings):
        print(f"\n{collective:12}{'ms':>11}{'bus MB/s':>11}{'of a core':>11}")
        for each in timings:
            if each.collective == collective:
                print(
                    f"{as_size(each.bytes):>12}{1000 * each.seconds:11.3f}"
                    f"{each.bus_bytes_per_s / 1e6:11.1f}{each.core_seconds / each.seconds:11.0%}"
                )
    figures = {"ranks": ranks, "where": cluster.describe(), "timings": [*map(asdict, timings)]}
    write_figures(options.json, figures)


if __name__ == "__main__":
    main()
