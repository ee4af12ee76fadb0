"""Builds of the libraries that together cover every choice, each followed by examples/embed.

| libtorch     | Optional parts | Reaches the example through                  |
| oldest, CPU  | none           | CPack's archive, with the sources removed    |
| newest, CUDA | all            | FetchContent, from a repository with no tree |
"""

import shutil
import sys

import pytest
from conftest import ROOT
from projects import (
    build_embed,
    build_project,
    build_target,
    check_embed,
    find_tandem,
    must_run,
    unpack_archive,
)

pytestmark = pytest.mark.full
OLDEST, NEWEST = "2.10.0", "2.16.0"


def kept_libtorch(name, install):
    """A folder beside launch/setup's environment, which `install` fills on the first run."""
    folder = (ROOT / ".venv").resolve().parent / name
    if not (folder / "installed").exists():
        shutil.rmtree(folder, ignore_errors=True)
        install(folder)
        (folder / "installed").touch()
    return folder


def install_oldest(folder):
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if not conda:
        pytest.skip("a libtorch without CUDA comes from conda-forge, through micromamba or conda")
    channel = ["--override-channels", "-c", "conda-forge"]
    must_run(conda, "create", "-q", "-y", "-p", folder, *channel, f"libtorch={OLDEST}=cpu_generic*")


def install_newest(folder):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    must_run(*pip, "--target", folder, f"torch=={NEWEST}")


def copy_sources(folder):
    for name in ("benchmarks", "cmake", "collectives", "examples", "launch", "runtime", "tests"):
        shutil.copytree(ROOT / name, folder / "tandem" / name)
    shutil.copy(ROOT / "CMakeLists.txt", folder / "tandem")
    return folder / "tandem"


def test_the_oldest_libtorch_without_cuda_images_or_urls_through_the_archive(tmp_path):
    libtorch = kept_libtorch(f"libtorch-{OLDEST}-cpu", install_oldest)
    source, build = copy_sources(tmp_path), tmp_path / "build"
    optional = ("CLI11", "CURL", "GTest", "JPEG", "PNG", "pugixml")
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in optional]
    settings = ["-DTANDEM_BUILD_EXAMPLES=OFF", "-DTANDEM_WERROR=ON", *hidden]
    assert f"libtorch {OLDEST} has no CUDA" in build_project(source, build, [libtorch], *settings)
    prefix = unpack_archive(build, tmp_path)
    shutil.rmtree(source)
    shutil.rmtree(build)

    program, _ = build_embed(tmp_path, [prefix, libtorch], *hidden)
    check_embed(program, tmp_path)
    assert "libtorch_cuda" not in must_run("ldd", program)
    outcome = find_tandem(tmp_path, [prefix, libtorch], arguments="REQUIRED COMPONENTS vision")
    assert "built without tandem::vision" in outcome.err
    outcome = find_tandem(tmp_path, [prefix, libtorch], arguments="REQUIRED COMPONENTS train")
    assert "built without tandem::train" in outcome.err
    assert not (prefix / "include" / "tandem" / "train.h").exists()


def test_the_newest_libtorch_with_cuda_and_everything_through_a_git_url(tmp_path):
    libtorch = kept_libtorch(f"torch-{NEWEST}", install_newest) / "torch"
    source = copy_sources(tmp_path)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "-C", source]
    must_run(*git, "init", "--initial-branch=main")
    must_run(*git, "add", ".")
    must_run(*git, "commit", "--no-verify", "--no-gpg-sign", "--message=Tandem")
    must_run(*git, "clone", "--bare", ".", tmp_path / "tandem.git")
    shutil.rmtree(source)

    url = f"-DEMBED_TANDEM_URL={(tmp_path / 'tandem.git').as_uri()}"
    program, log = build_embed(tmp_path, [libtorch], url, "-DTANDEM_WERROR=ON")
    assert f"libtorch {NEWEST}, with the CUDA back end" in log
    check_embed(program, tmp_path)
    assert f"{libtorch}/lib/libtorch_cuda.so" in must_run("ldd", program)

    # Only what the project links has been built.
    built = sorted(path.name for path in program.parent.rglob("lib*.a"))
    assert "libtandem_runtime.a" in built
    assert "libtandem_vision.a" not in built
    assert "libtandem_train.a" not in built
    build_target(program.parent, "tandem_train_vision")
