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


@pytest.mark.parametrize("hosts", [("--hostfile", "my hosts"), ("--hostfile=my hosts",)])
def test_train_leaves_the_ranks_to_a_host_file(checkout, hosts):
    for name in ("setup", "build"):
        script(checkout / "launch" / name, "")
    script(checkout / "launch" / "mpirun", "printf '%s\\n' \"$@\"")
    words = launch(checkout, "train", "--steps", "1", *hosts).stdout.splitlines()
    assert words == ["--hostfile", "my hosts", f"{checkout}/build/bin/tandem-lm", "--steps", "1"]


def with_bare_python(checkout):
    """Setup logs its calls, and has made an environment without any package."""
    log = checkout.parent / "setup.log"
    script(checkout / "launch" / "setup", f"""echo "setup $*" >>'{log}'""")
    script(checkout / "launch" / "build", "")
    script(checkout / "launch" / "mpirun", "printf '%s\\n' \"$@\"")
    script(checkout / ".venv" / "bin" / "python", f"""exec '{sys.executable}' -S "$@" """)
    return log


@pytest.mark.parametrize(("model", "data"), [("tiny", "a.txt"), ("model", "a.npy")])
def test_train_needs_no_packages_for_bytes_or_tokens(checkout, monkeypatch, model, data):
    monkeypatch.chdir(checkout.parent)
    log = with_bare_python(checkout)
    for name in ("config.json", "tokenizer.json"):
        script(Path(model, name), "")
    Path(data).write_text("a")
    flags = ["--model", model, "--out=my run", "", "--lr", "-1", "--data", data]
    outcome = launch(checkout, "train", *flags)
    assert outcome.stdout.splitlines()[3:] == flags, outcome.stderr
    assert log.read_text() == "setup \n"


def test_train_starts_no_job_if_the_data_cannot_be_prepared(checkout):
    with_bare_python(checkout)
    outcome = launch(checkout, "train", "--model", "tiny", "--chat")
    assert (outcome.returncode, outcome.stdout) == (1, "")
    assert "a --model that has a tokenizer" in outcome.stderr


def test_train_tells_other_hosts_where_models_are_cached(checkout):
    with_bare_python(checkout)
    outcome = launch(checkout, "train", "--hostfile", "hosts", HF_HOME="/my models")
    assert outcome.stdout.splitlines()[2:4] == ["env", "HF_HOME=/my models"]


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
          *find_spec* | *getsitepackages*) echo '{checkout.parent}' ;;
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


@pytest.mark.parametrize(
    ("cuda", "package", "folder"),
    [("13.0", "nvidia-cuda-cccl", "cu13"), ("12.8", "nvidia-cuda-cccl-cu12", "cuda_nvcc")],
)
def test_setup_adds_the_headers_that_a_wheel_lacks(checkout, cuda, package, folder):
    log = fake_python(checkout)
    own, headers = checkout.parent / "torch", checkout.parent / "nvidia" / folder / "include"
    headers.mkdir(parents=True)
    script(own / "lib" / "libtorch_cpu.so", "")
    (own / "version.py").write_text(f"cuda: Optional[str] = '{cuda}'\n")
    for _ in range(2):
        assert launch(checkout, "setup", TANDEM_TORCH=str(own)).returncode == 0
    assert log.read_text().count(f"{package}=={cuda}.*") == 1
    assert (checkout / ".venv" / "cuda-headers").resolve() == headers


def bare_system(checkout, *programs):
    """Settings under which setup finds no package. `programs` log their calls and make prefixes."""
    tools, log = checkout.parent / "tools", checkout.parent / "calls.log"
    basics = "bash sh env cat cp cut dirname flock grep head ln mkdir rm touch uname"
    for name in basics.split():
        (tools / name).symlink_to(shutil.which(name))
    for name in programs:
        script(
            tools / name,
            f"""echo "{name} $*" >>'{log}'
            if [ "$4" = --prefix ]; then mkdir -p "$5/conda-meta"; fi""",
        )
    fake_python(checkout)
    log.touch()
    return {"PATH": str(tools), "MPI_HOME": ""}, log


@pytest.mark.parametrize("tool", ["micromamba", "conda"])
def test_setup_without_apt_takes_everything_from_conda_forge_once(checkout, tool):
    settings, log = bare_system(checkout, tool)
    for arguments in ([], [], ["--test"]):
        outcome = launch(checkout, "setup", *arguments, **settings)
        assert outcome.returncode == 0, outcome.stderr
    first, second, _s3_server = log.read_text().splitlines()
    assert first.startswith(f"{tool} create") and second.startswith(f"{tool} install")
    assert "--override-channels --channel conda-forge gxx" in first
    assert ("openmpi" in first, "gtest" in first, "gtest" in second) == (True, False, True)
    assert (checkout / ".venv" / "conda" / "conda-meta").is_dir()


def test_setup_for_the_long_tests_adds_open_mpi_5(checkout):
    settings, log = bare_system(checkout, "micromamba")
    assert launch(checkout, "setup", "--full", **settings).returncode == 0
    assert log.read_text().endswith("--override-channels --channel conda-forge openmpi=5\n")
    assert (checkout / ".venv" / "open-mpi-5" / "conda-meta").is_dir()


def test_setup_without_apt_or_conda_names_both_ways(checkout):
    settings, _ = bare_system(checkout)
    outcome = launch(checkout, "setup", **settings)
    assert outcome.returncode == 1
    assert "libspdlog-dev" in outcome.stderr
    assert "micromamba, mamba or conda" in outcome.stderr


def test_setup_with_apt_adds_what_the_link_tests_need(checkout):
    settings, log = bare_system(checkout, "apt-get", "micromamba")
    script(checkout.parent / "tools" / "sudo", 'shift; "$@"')
    assert launch(checkout, "setup", "--test", **settings).returncode == 0
    assert "libspdlog-dev" in log.read_text()
    assert "iproute2" in log.read_text()
    assert not (checkout / ".venv" / "conda").exists()


def test_no_bundle_is_made_of_open_mpi_5(checkout):
    script(checkout / "launch" / "setup", "")
    script(checkout / ".venv" / "libtorch" / "version.py", "")
    script(checkout.parent / "tools" / "mpirun", "echo 'mpirun (Open MPI) 5.0.8'")
    outcome = launch(checkout, "bundle", MPI_HOME="")
    assert outcome.returncode == 1
    assert "only Open MPI 4 can be packed, but this is 'mpirun (Open MPI) 5.0.8'" in outcome.stderr


@pytest.mark.full
def test_the_bundle_runs_with_the_systems_mpi_hidden(tmp_path):
    if not importlib.util.find_spec("torch"):
        pytest.skip("a bundle is made for a torch wheel")
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("hiding files needs a mount namespace")
    bundle = tmp_path / "bundle"
    subprocess.run([LAUNCH / "bundle", bundle], check=True)
    assert sum(path.lstat().st_size for path in bundle.rglob("*")) < 60 * 2**20
    for from_the_wheel in ("libtorch*", "libcudart*", "libnvrtc*"):
        assert not list(bundle.rglob(from_the_wheel))
    assert (bundle / "bin" / "probe").exists()
    assert (bundle / "bin" / "tensor-bytes.so").exists()

    moved = bundle.rename(tmp_path / "moved")
    hide = """
        for path in /usr/lib/*/{openmpi,pmix2} /usr/share/{openmpi,pmix} /etc/openmpi; do
          [ ! -d $path ] || mount -t tmpfs none $path
        done
        for path in /usr/lib/*/lib{mpi,open-,pmix,hwloc,spdlog,fmt}*.so* /usr/bin/orte*; do
          [ ! -f $path ] || mount --bind /dev/null $path
        done
        ! mpirun --version 2>/dev/null || exit 9
        "$0/test" --device cpu --gtest_color=no \\
          --gtest_filter='Communicator.AllGather*:*.AllReduceKnows*:Decoder.Every*:Decoder.Rotary*'
        "$0/benchmarks/compare" --model "$1" --cases 1x8 --ranks 1 --rounds 1 --steps 1 \\
          --systems fsdp2 --dtype bf16
        ! CUDA_VISIBLE_DEVICES= "$0/test" >"$0/without-gpu" 2>&1
    """
    (tmp_path / "tiny.json").write_text(
        '{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,'
        ' "num_attention_heads": 2}'
    )
    environment = os.environ | {"TANDEM_PYTHON": sys.executable}
    command = ["unshare", "-rm", "bash", "-ec", hide, moved, tmp_path / "tiny.json"]
    outcome = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    assert outcome.stderr == ""
    assert outcome.stdout.count("[  PASSED  ] 2 tests") == 4
    assert "in fp32 match plain libtorch" in outcome.stdout
    assert "\nfsdp2 " in outcome.stdout
    assert (moved / "without-gpu").read_text().startswith("== tandem kernels")
