"""The launch scripts' decisions, with stand-ins for the programs that they call."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCH = Path(__file__).resolve().parents[2] / "launch"


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout é"
    shutil.copytree(LAUNCH, root / "launch")
    script(tmp_path / "tools" / "nvidia-smi", "exit 1")
    return root


def launch(root, name, *arguments, **settings):
    environment = {
        "PATH": f"{root.parent / 'tools'}:{os.environ['PATH']}",
        "HOME": str(root.parent),
        **{key: os.environ[key] for key in ("MPI_HOME", "PYENV_ROOT") if key in os.environ},
        **settings,
    }
    command = [root / "launch" / name, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("gpus", "arguments", "settings", "ranks"),
    [
        (0, [], {}, "2"),
        (3, [], {}, "3"),
        (3, [], {"CUDA_VISIBLE_DEVICES": "1"}, "1"),
        (3, [], {"CUDA_VISIBLE_DEVICES": ""}, "2"),
        (3, ["--device", "cpu"], {}, "2"),
        (3, ["--steps", "1", "-n", "5"], {}, "5"),
    ],
)
def test_train_starts_a_rank_per_gpu_or_else_two(checkout, gpus, arguments, settings, ranks):
    script(checkout.parent / "tools" / "nvidia-smi", f"seq {gpus} | sed 's/^/GPU /'")
    for name in ("setup", "build"):
        script(checkout / "launch" / name, "")
    script(checkout / "launch" / "mpirun", "printf '%s\\n' \"$@\"")
    words = launch(checkout, "train", *arguments, "--data", "my $text", **settings).stdout
    assert words.splitlines()[:2] == ["-n", ranks]
    assert words.splitlines()[-2:] == ["--data", "my $text"]


def test_train_refuses_a_bad_number_of_ranks(checkout):
    outcome = launch(checkout, "train", "-n", "0")
    assert outcome.returncode == 2
    assert "-n is '0'" in outcome.stderr


def test_mpirun_says_when_the_program_is_missing(checkout):
    outcome = launch(checkout, "mpirun", "-n", "1", "./absent")
    assert outcome.returncode != 0
    assert "absent" in outcome.stderr


def fake_python(checkout, refused=""):
    """A python3 whose environments log their pip commands, and fail those that have `refused`."""
    log = checkout.parent / "pip.log"
    inner = checkout.parent / "inner"
    script(
        inner,
        f"""case "$*" in
          *pip*) echo "$*" >>'{log}'; case "$*" in *'{refused or "never"}'*) exit 1;; esac ;;
          *find_spec*) echo '{checkout.parent}' ;;
        esac""",
    )
    script(
        checkout.parent / "tools" / "python3",
        f"""[ "$2" = venv ] || exit 0
        mkdir -p "$3/bin"
        for name in python pip; do cp '{inner}' "$3/bin/$name"; done""",
    )
    return log


@pytest.mark.parametrize(("driver", "cuda_12"), [("570.86.10", True), ("580.65.06", False)])
def test_setup_picks_the_wheel_for_the_driver_and_installs_it_once(checkout, driver, cuda_12):
    script(checkout.parent / "tools" / "nvidia-smi", f"echo {driver}")
    log = fake_python(checkout)
    for _ in range(2):
        assert launch(checkout, "setup").returncode == 0
    assert log.read_text().count("torch==2.11.0") == 1
    assert ("whl/cu128" in log.read_text()) == cuda_12
    assert (checkout / ".venv").resolve().parent == checkout.parent / ".cache" / "tandem"


def test_setup_takes_the_nearest_torch_if_it_must(checkout):
    log = fake_python(checkout, refused="torch==2.11.0")
    assert launch(checkout, "setup").returncode == 0
    assert "torch==2.11.*" in log.read_text()


def test_setup_reuses_the_users_libtorch(checkout):
    log = fake_python(checkout)
    own = checkout.parent / "my libtorch"
    script(own / "lib" / "libtorch_cpu.so", "")
    assert launch(checkout, "setup", TANDEM_TORCH=str(own)).returncode == 0
    assert (checkout / ".venv" / "libtorch").resolve() == own
    assert not log.exists()
    assert "no lib/libtorch_cpu.so" in launch(checkout, "setup", TANDEM_TORCH="/").stderr


def test_the_bundle_runs_with_the_systems_mpi_hidden(tmp_path):
    if not importlib.util.find_spec("torch"):
        pytest.skip("a bundle is made for a torch wheel")
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("hiding files needs a mount namespace")
    bundle = tmp_path / "bundle"
    subprocess.run([LAUNCH / "bundle", bundle], check=True)
    assert sum(path.lstat().st_size for path in bundle.rglob("*")) < 60 * 2**20
    assert not list(bundle.rglob("libtorch*"))

    moved = bundle.rename(tmp_path / "moved")
    hide = """
        for path in /usr/lib/*/{openmpi,pmix2} /usr/share/{openmpi,pmix} /etc/openmpi; do
          [ ! -d $path ] || mount -t tmpfs none $path
        done
        for path in /usr/lib/*/lib{mpi,open-,pmix,hwloc,spdlog,fmt}*.so* /usr/bin/orte*; do
          [ ! -f $path ] || mount --bind /dev/null $path
        done
        ! mpirun --version 2>/dev/null || exit 9
        "$0/test" --device cpu --gtest_color=no --gtest_filter='Communicator.All*:Llama.*'
    """
    environment = os.environ | {"TANDEM_PYTHON": sys.executable}
    command = ["unshare", "-rm", "bash", "-ec", hide, moved]
    outcome = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert outcome.returncode == 0, outcome.stderr
    assert outcome.stdout.count("[  PASSED  ] 2 tests") == 4
