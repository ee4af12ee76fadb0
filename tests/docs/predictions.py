"""usage: predictions.py. Rewrites the planner's figures in the manual, from the built `tandem`."""

import functools
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PLANNING = ROOT / "docs" / "speed-and-memory.md"
PRECISION = ROOT / "docs" / "precision-and-offloading.md"
EXPERTS = ROOT / "docs" / "experts-and-long-sequences.md"
MUON = ROOT / "docs" / "muon.md"
TANDEM = Path(os.environ.get("TANDEM_BIN", ROOT / "build" / "bin")) / "tandem"
SAMPLE = re.compile(r"(build/bin/tandem plan (.*)\n```\n\n```text\n)[^`]*")

H100_FLOPS = 989e12
MODELS = {
    "A quarter of Llama 3 8B": ROOT / "benchmarks" / "quarter-8b.json",
    "Llama 3 8B": "llama3-8b",
    "Llama 3 70B": "llama3-70b",
    "Llama 3.2 1B": "llama3-1b",
    "Qwen3-30B-A3B": "qwen3-30b-a3b",
    "SmolLM2-135M": "135m",
}
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
LLAMA_2 = {
    "Llama 2 7B": (4096, 11008, 32, 32, 32),
    "Llama 2 13B": (5120, 13824, 40, 40, 40),
    "Llama 2 70B": (8192, 28672, 80, 64, 8),
}


def plan(*flags):
    command = [TANDEM, "plan", *map(str, flags)]
    return subprocess.check_output(command, text=True, env=os.environ | {"TANDEM_KERNELS": "auto"})


def predict(model, *flags):
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        if model in LLAMA_2:
            json.dump(dict(zip(SIZES, LLAMA_2[model], strict=True), vocab_size=32000), config)
            config.flush()
        return json.loads(plan("--json", "--model", MODELS.get(model, config.name), *flags))


def rows_under(heading, text):
    """The rows of the table that has a column with this heading, each as its line and its cells."""
    body = re.search(rf"\| {re.escape(heading)} \|.*\n.*\n((?:\|.*\n)+)", text)[1]
    return [(line, [cell.strip() for cell in line.split("|")[1:-1]]) for line in body.splitlines()]


def h200_row(cells, text):
    model, batch, layers = cells[:3]
    measured = next(
        row for _, row in rows_under("Step ms / peak MiB", text) if row[:2] == [model, batch]
    )
    measured_ms = float(measured[3 if layers == "Plain" else 2].split("/")[0])
    sequences, _, length = batch.split()
    flags = ["--gpu", "h200", "--kernels", "libtorch", "--micro-batch", sequences]
    flags += ["--shard-embeddings", "off"]  # as in the measured runs
    flags += ["--seq-len", length, *(["--plain-layers"] if layers == "Plain" else [])]
    ms = 1000 * predict(model, *flags)["step_seconds"]
    return [*cells[:3], f"{ms:.1f}", f"{ms / measured_ms - 1:+.0%}"]


def a100_row(cells, _text):
    model, ranks, length, recomputed, published = cells[:5]
    flags = ["--gpu", "a100", "--micro-batch", 1, "--reduce-dtype", "bf16", "--plain-layers"]
    result = predict(
        model, *flags, "--ranks", ranks, "--seq-len", length, "--recompute", recomputed
    )
    seconds = result["step_seconds"]
    return [
        *cells[:5],
        f"{seconds:.2f}",
        f"{seconds / float(published) - 1:+.0%}",
        f"{result['total_bytes'] / 2**30:.1f}",
        "yes" if result["fits"] else f"with {result['fewest_recomputed']} recomputed",
    ]


def flags_in(cell):
    """It has them in backticks, or else says that there are none."""
    return "".join(re.findall(r"`(.*)`", cell)).split()


def one_h100_row(cells, _text):
    job = ["--gpu", "h100", "--seq-len", 4096, "--micro-batch", 1, *flags_in(cells[0])]
    fewest = predict("Llama 3 8B", *job)["fewest_recomputed"]
    job += ["--recompute", fewest or 0]
    one, many = (predict("Llama 3 8B", *job, "--global-batch", count) for count in (1, 32))
    return [
        cells[0],
        "does not fit" if fewest is None else str(fewest),
        f"{one['total_bytes'] / 2**30:.1f}",
        f"{one['host_bytes'] / 2**30:.1f}",
        *("" if fewest is None else f"{each['tokens_per_second']:,.0f}" for each in (one, many)),
    ]


def with_fewest_recomputed(model, *flags):
    """On H100s. If no number of recomputed layers fits, all are."""
    fewest = predict(model, "--gpu", "h100", *flags)["fewest_recomputed"]
    return predict(
        model, "--gpu", "h100", *flags, "--recompute", "all" if fewest is None else fewest
    )


def layout_row(model, job, cells, _text):
    result = with_fewest_recomputed(model, "--ranks", 8, *job.split(), *flags_in(cells[0]))
    seconds = result["step_seconds"]
    speed = [
        f"{result['tokens_per_second'] / 8:,.0f}",
        f"{result['model_flops'] / seconds / H100_FLOPS:.0%}",
        f"{result['all_to_all_seconds'] / seconds:.0%}",
    ]
    return [
        cells[0],
        str(result["job"]["recompute"]) if result["fits"] else "does not fit",
        f"{result['total_bytes'] / 2**30:.1f}",
        *(speed if result["fits"] else [""] * len(speed)),
    ]


def muon_row(cells, _text):
    """Steps of 64k tokens a rank."""
    model, ranks = cells[0], int(cells[1])
    job = ["--ranks", ranks, "--seq-len", 4096, "--global-batch", 16 * ranks, *flags_in(cells[2])]
    result = with_fewest_recomputed(model, *job, "--optimizer", "muon")
    return [
        *cells[:3],
        str(result["job"]["recompute"]),
        f"{result['step_seconds']:.2f}",
        f"{1000 * result['update_seconds']:.0f}",
        f"{result['muon_cost']:.1%}",
    ]


# Each page's tables, by the heading of one column.
TABLES = {
    PLANNING: {"Predicted on an H200, ms": h200_row, "Published, s": a100_row},
    PRECISION: {"Llama 3 8B on one H100": one_h100_row},
    EXPERTS: {
        "Qwen3-30B-A3B on 8 H100s": functools.partial(
            layout_row, "Qwen3-30B-A3B", "--seq-len 4096 --micro-batch 4"
        ),
        "Llama 3 8B at 128k tokens on 8 H100s": functools.partial(
            layout_row, "Llama 3 8B", "--seq-len 131072 --micro-batch 1 --global-batch 8"
        ),
    },
    MUON: {"Muon adds": muon_row},
}


def refreshed(page):
    text = page.read_text(encoding="utf-8")
    text, samples = SAMPLE.subn(lambda found: found[1] + plan(*found[2].split()), text)
    if page == PLANNING and samples == 0:
        raise ValueError(f"{page} shows no output of tandem plan; change SAMPLE to match it")
    for heading, row in TABLES[page].items():
        for line, cells in rows_under(heading, text):
            text = text.replace(line, f"| {' | '.join(row(cells, text))} |")
    return text


if __name__ == "__main__":
    for each in TABLES:
        each.write_text(refreshed(each), encoding="utf-8")
