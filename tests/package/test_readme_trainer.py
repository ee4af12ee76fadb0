"""The README's trainer, as a newcomer builds it against the installed package."""

import re
import shutil

import pytest
from conftest import ROOT, read_metrics, run_job
from projects import BUILD, CMAKE, build_project, must_run

EXAMPLE = ROOT / "examples" / "minimal"


def test_the_readme_shows_the_whole_example_in_at_most_40_lines():
    source = (EXAMPLE / "main.cpp").read_text()
    assert source in re.findall(r"```cpp\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert len(source.splitlines()) <= 40


def test_it_learns_and_resumes_on_another_number_of_ranks(tmp_path):
    must_run(CMAKE, "--install", BUILD, "--prefix", tmp_path / "prefix")
    source = shutil.copytree(EXAMPLE, tmp_path / "minimal")
    build_project(source, tmp_path / "minimal-build", [tmp_path / "prefix"])
    out = tmp_path / "run"

    def run(ranks):
        program = str(tmp_path / "minimal-build" / "minimal")
        flags = ("--data", ROOT / "docs" / "design.md", "--device", "cpu", "--ema", 0.9)
        outcome = run_job(ranks, program, *flags, "--steps", 20, "--save-every", 10, "--out", out)
        assert outcome.status == 0, outcome.err
        return outcome.out, read_metrics(out)

    _, unbroken = run(2)
    assert unbroken[-1]["val_loss"] < unbroken[0]["loss"] - 1.5
    assert unbroken[-1]["val_accuracy"] > 0.1

    # Three ranks do not divide the batch of 32.
    shutil.rmtree(out / "checkpoints" / "step-00000020")
    shown, resumed = run(3)
    assert "resuming after step 10" in shown
    for key in ("loss", "grad_norm", "lr"):
        expected = pytest.approx([line[key] for line in unbroken], rel=1e-4)
        assert [line[key] for line in resumed] == expected
    assert resumed[-1]["val_loss"] == pytest.approx(unbroken[-1]["val_loss"], rel=1e-4)
