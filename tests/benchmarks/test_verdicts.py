"""What the benchmarks conclude from figures, which are made up here."""

import importlib
import json
from pathlib import Path

import pytest
from test_benchmarks import BENCHMARKS

pytest.importorskip("torch", reason="TANDEM_TORCH names a libtorch without Python")


class FakeGpu:
    """Runs benchmarks/compare --device cuda, with made-up metrics in place of each job."""

    def __init__(self, monkeypatch, folder):
        monkeypatch.syspath_prepend(BENCHMARKS)
        self.monkeypatch, self.folder = monkeypatch, folder
        self.compare, self.cluster = map(importlib.import_module, ("compare", "cluster"))
        self.name = "NVIDIA H200"
        self.jobs, self.failing = [], set()
        self.metrics = {
            "tandem": {"step_ms": 40, "peak_device_mib": 1100},
            "compiled": {"step_ms": 44, "peak_device_mib": 1000},
        }
        monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
        monkeypatch.setattr("torch.cuda.get_device_name", lambda: self.name)
        monkeypatch.setattr(self.cluster, "output_of", self.job)
        monkeypatch.setattr("random_weights.write_random_weights", lambda *_: None)

    def job(self, system, command):
        words = [str(word) for word in command]
        self.jobs.append((system, words))
        if system in self.failing:
            raise self.cluster.RunFailed(f"{system} failed: out of memory")
        line = {"loss": 9, "grad_norm": 2, "step_ms": 60, "peak_device_mib": 2000}
        text = json.dumps(line | self.metrics.get(system, {})) + "\n"
        out = Path(words[words.index("--out") + 1])
        (out / "metrics.jsonl").write_text(text * int(words[words.index("--steps") + 1]))

    def run(self, *flags):
        path = self.folder / "figures.json"
        usual = ["compare", "--device", "cuda", "--steps", "1", "--json", str(path)]
        self.monkeypatch.setattr("sys.argv", [*usual, *flags])
        self.compare.main()
        return json.loads(path.read_text())


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    return FakeGpu(monkeypatch, tmp_path)


def test_on_a_gpu_each_case_is_held_against_its_targets(gpu, tmp_path, capsys):
    (tmp_path / "liger_kernel.py").touch()
    gpu.monkeypatch.syspath_prepend(tmp_path)
    figures = gpu.run("--rounds", "1")
    found = {
        case: [(round(each["value"], 3), each["met"]) for each in runs["targets"]]
        for case, runs in figures.items()
    }
    assert found == {
        "llama3-1b:4x2048": [(1.1, False), (1.1, False)],
        "quarter-8b:2x4096": [(1.1, True), (1.1, True)],
        "135m:16x1024": [(40, True)],
        "135m:2x512": [(40, False)],
        "quarter-8b:2x4096+fp8": [(1.1, False), (1.5, True)],
        "quarter-8b:2x4096+offload": [(1.5, True)],
        "twelfth-30b-a3b:4x4096": [(1.5, True), (1.1, False)],
        "llama3-1b:4x2048+muon": [(0.667, True)],
    }
    assert [system for system, _ in gpu.jobs] == [
        *["tandem", "fsdp2", "compiled", "liger"] * 4,
        *("tandem", "without", "compiled", "torchao"),
        *("tandem", "without"),
        *("tandem", "fsdp2", "compiled"),
        *("tandem", "without"),
    ]
    for job, (system, words) in enumerate(gpu.jobs):
        assert ("TANDEM_KERNELS=tandem" in words) == (system in ("tandem", "without"))
        assert words[words.index("--dtype") + 1] == ("fp8" if job == 16 else "bf16")
        assert ("--offload" in words) == (job == 20)
        assert ("--optimizer" in words) == (job == 25)
        assert any(word.endswith("peer_sparse.py") for word in words) == (job in (23, 24))
    for job, batch in {20: ["64", "2"], 21: ["64", "2"], 25: ["32", "4"], 26: ["32", "4"]}.items():
        words = gpu.jobs[job][1]
        assert [
            words[words.index(flag) + 1] for flag in ("--global-batch", "--micro-batch")
        ] == batch
    printed = capsys.readouterr()
    assert (printed.out.count("MISSED"), printed.err) == (5, "")

    gpu.name = "NVIDIA A100"
    assert gpu.run("--cases", "135m:2x512")["135m:2x512"]["targets"] == []


def test_a_peer_that_fails_costs_only_its_own_figures(gpu, capsys):
    gpu.failing = {"compiled"}
    with pytest.raises(SystemExit, match="lacks compiled"):
        gpu.run("--cases", "llama3-1b:4x2048", "--systems", "compiled", "fsdp2")
    assert [system for system, _ in gpu.jobs].count("compiled") == 1
    printed = capsys.readouterr()
    assert ("\nfsdp2 " in printed.out, "out of memory" in printed.err) == (True, True)


@pytest.mark.parametrize("change", [{"loss": 9.1}, {"grad_norm": 2.1}, {"loss": None}])
def test_a_peer_that_computes_something_else_is_refused(gpu, change):
    gpu.metrics["fsdp2"] = change
    with pytest.raises(SystemExit, match="not do the same work"):
        gpu.run("--cases", "135m:2x512")


def test_the_steps_that_muon_saves_are_against_each_optimizers_best_rate(monkeypatch, capsys):
    def loss_of(options, name, flags):
        best, speed = {"adamw": (0.0025, 1), "muon": (0.04, 2)}[flags["--optimizer"]]
        if flags["--lr"] > 2 * best:
            return 4 + flags["--lr"]
        return 3 + abs(flags["--lr"] - best) - speed * flags["--steps"] / 1000

    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr("text_run.validation_loss", loss_of)
    monkeypatch.setattr("sys.argv", ["muon"])
    importlib.import_module("muon").main()
    printed = capsys.readouterr().out
    assert "AdamW at 0.0025: 2.4000" in printed
    assert "Muon at 0.04: 1.8000" in printed
    assert "about 300 of 600 steps, and so saves 50%" in printed
