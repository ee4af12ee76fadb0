"""Times whole epochs of Tandem's loader and its peers, all on the CPU, and prints the ratios."""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import loader_data
import loader_remote
from cluster import BIN, HERE, output_file, output_of, write_figures
from loader_job import Job, Result

WORKLOADS = ("photos", "random", "small", "filter", "tokens", "remote")
# Tandem's rate over that of PyTorch with Pillow. Every other ratio has a target of 1.
TARGETS = {"photos": 2, "random": 2, "small": 5}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/loader", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--batches", nargs="+", type=int, default=[16, 64, 128])
    add("--workers", nargs="+", type=int, default=[0, 1, 2])
    add("--seconds", type=float, default=0.5, help="epochs are timed for at least this long")
    add("--photos", type=Path, default=Path("/usr/share/backgrounds"), help="large JPEGs")
    add("--dali", type=Path, metavar="PYTHON", help="a Python that has NVIDIA DALI and NumPy")
    add("--json", type=output_file, help="also write the figures against peers here")
    options = parser.parse_args()
    if not all(1 <= batch <= 1280 for batch in options.batches) or min(options.workers) < 0:
        parser.error("batches must be from 1 to 1280, and workers 0 or more")
    if options.dali and not options.dali.is_file():
        parser.error(f"--dali: there is no file '{options.dali}'")
    return options


def prepare(workload: str, folder: Path, options: argparse.Namespace) -> Job:
    path = folder / ("tokens.bin" if workload == "tokens" else "images")
    job = Job(str(path), options.batches, options.workers, options.seconds)
    if workload == "photos":
        loader_data.photographs(path, options.photos)
        job.crop = 224
    elif workload == "random":
        loader_data.noise(path, 1280)
    elif workload == "small":
        loader_data.small(path, options.photos)
    elif workload == "filter":
        loader_data.linked_noise(path)
        job.labels = (0, 13)
    else:
        loader_data.tokens(path)
        job.seq_len = 1024
    return job


def systems(job: Job, options: argparse.Namespace) -> dict[str, list[str | Path]]:
    commands: dict[str, list[str | Path]] = {
        "tandem": [HERE.parent / "launch" / "mpirun", "-n", "1", BIN / "loader-epochs"]
    }
    for name in ["memmap"] if job.seq_len else ["pillow", "decode_jpeg"]:
        commands[name] = [sys.executable, HERE / "loader_pytorch.py", name]
    if options.dali and not job.seq_len and max(job.workers) > 0:
        commands["dali"] = [options.dali, HERE / "loader_dali.py"]
    return commands


def run(system: str, command: list[str | Path], job: Job) -> list[Result]:
    output = output_of(f"loader: {system}", [*command, json.dumps(asdict(job))])
    return [Result(**json.loads(line)) for line in output.splitlines()]


def print_table(workload: str, job: Job, results: dict[str, list[Result]]) -> None:
    columns = "".join(f"{f'{workers} workers':>11}" for workers in job.workers)
    print(f"{'batch':>5}  {'':12}{columns}{'CPU us':>9}{'Tandem is':>11}")
    for batch in job.batches:
        rows = {
            system: {each.workers: each for each in runs if each.batch == batch}
            for system, runs in results.items()
        }
        best = {system: max(row.values(), key=lambda run: run.rate) for system, row in rows.items()}
        ours = best["tandem"]
        for system, row in rows.items():
            theirs = best[system]
            if theirs.epoch != ours.epoch or abs(theirs.mean - ours.mean) > 0.1 + ours.mean / 50:
                sys.exit(f"loader: {system} did other work than Tandem: {theirs} against {ours}")
            rates = "".join(f"{row[n].rate:11.0f}" if n in row else f"{'':11}" for n in job.workers)
            line = f"{batch:5}  {system:12}{rates}{theirs.cpu_us:9.1f}"
            if system != "tandem":
                target = TARGETS.get(workload, 1) if system == "pillow" else 1
                ratio = ours.rate / theirs.rate
                line += f"{ratio:10.2f}x" + (f"  below the target of {target}x" * (ratio < target))
            print(line, flush=True)


def main() -> None:
    options = parse_arguments()
    print(f"Samples a second on {len(os.sched_getaffinity(0))} cores.", end=" ")
    print("CPU time per sample and ratios are at each system's best worker count.")
    figures = {}
    for workload in options.workloads:
        if workload == "remote":
            print(flush=True)
            loader_remote.main()
            continue
        with tempfile.TemporaryDirectory() as folder:
            job = prepare(workload, Path(folder), options)
            sizes = [file.stat().st_size for file in Path(folder).rglob("*.*")]
            print(f"\n{workload}: {len(sizes)} file(s) of {sum(sizes) / len(sizes) / 1000:.1f} kB")
            results = {name: run(name, each, job) for name, each in systems(job, options).items()}
        print_table(workload, job, results)
        figures[workload] = {name: [asdict(r) for r in runs] for name, runs in results.items()}
    write_figures(options.json, figures)


if __name__ == "__main__":
    main()
