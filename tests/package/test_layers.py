"""The build's check of the layers, on small trees that break one rule each."""

import pytest
from conftest import ROOT, run_alone
from projects import CMAKE

SOUND = {
    "benchmarks/b.cpp": '#include "tandem/engine.h"\nauto g = at::detail::createCPUGenerator(0);\n',
    "collectives/src/backend.h": "",
    "collectives/src/journal.h": '#include "backend.h"\n',
    "examples/lm/main.cpp": "\n" * 700,
    "runtime/include/tandem/engine.h": "",
    "runtime/src/engine/unit.h": '#include "io/file.h"\n#include "backend.h"\n',
    "runtime/src/io/file.h": "",
}


def check(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    script = ROOT / "cmake" / "CheckLayers.cmake"
    return run_alone(CMAKE, f"-DROOT={folder}", "-DCOUNT_LINES=ON", "-P", script)


def test_a_sound_tree_passes(tmp_path):
    outcome = check(tmp_path, SOUND)
    assert (outcome.status, outcome.err) == (0, "")


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("runtime/src/io/a.cpp", '#include "engine/unit.h"', "in a layer above its own"),
        ("runtime/src/io/a.cpp", '#include "tandem/engine.h"', "in a layer above its own"),
        ("runtime/include/tandem/optim.h", "#include <tandem/train/a.h>", "a layer above"),
        ("runtime/src/new/a.cpp", "", "is in no layer"),
        ("runtime/src/engine/a.cpp", '#include "journal.h"', "private to collectives"),
        ("collectives/src/a.cpp", "#include <ATen/ATen.h>", "knows neither"),
        ("collectives/src/a.cpp", '#include "tandem/engine.h"', "knows neither"),
        ("launch/cli/a.cpp", '#include "io/file.h"', "is not public"),
        ("launch/cli/a.cpp", '#include "../../runtime/src/io/file.h"', "is not public"),
        ("benchmarks/a.cpp", '#include "backend.h"', "is not public"),
        ("benchmarks/a.cpp", "tandem::detail::Unit unit;", "is not public"),
        ("benchmarks/a.cpp", "using namespace tandem::detail;", "is not public"),
        ("benchmarks/a.cpp", "auto& s = engine.state();", "is not public"),
        ("examples/a.h", "\n", "examples/ has 701 lines"),
    ],
)
def test_each_breach_is_named(tmp_path, file, text, message):
    outcome = check(tmp_path, SOUND | {file: text})
    assert outcome.status != 0
    assert message in " ".join(outcome.err.split())
