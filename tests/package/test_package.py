"""This build, installed and then moved, as the projects of other people meet it."""

import json
import re
import shutil
from pathlib import Path

import pytest
from conftest import BIN, ROOT, run_alone
from projects import (
    BUILD,
    CMAKE,
    LIBTORCH,
    build_embed,
    check_embed,
    configure,
    find_tandem,
    must_run,
    unpack_archive,
)

PUBLIC_CALLS = BUILD / "tests" / "libpublic_calls.a"
CONFIG = (BUILD / "package-files" / "TandemConfig.cmake").read_text()
VERSION = re.search(r"built with libtorch ([\d.]+\d)", CONFIG)[1]
HAS_VISION = (BIN / "tandem-images").exists()
HAS_CUDA = (BIN / "test-runtime-doubles").exists()


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    must_run(CMAKE, "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved é")


def fake_libtorch(folder, version=VERSION, cuda=None, abi="__cxx11"):
    """As much of a libtorch as configuring looks at."""
    major, minor, patch = version.split(".")
    headers = "include/torch/csrc/api/include/torch"
    files = {
        "lib/libtorch_cpu.so": "",
        "lib/libc10.so": f"_ZN3c105ErrorC1ENSt7{abi}12basic_string\n",
        f"{headers}/torch.h": "",
        f"{headers}/version.h": f"#define TORCH_VERSION_MAJOR {major}\n"
        f"#define TORCH_VERSION_MINOR {minor}\n#define TORCH_VERSION_PATCH {patch}\n",
    }
    if cuda:
        files |= {"lib/libtorch_cuda.so": "", "lib/libc10_cuda.so": f"libcudart.so.{cuda}\n"}
    for name, text in files.items():
        (folder / "torch" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "torch" / name).write_text(text)
    return folder / "torch"


def test_a_program_that_owns_mpi_trains_on_a_part_of_it(prefix, tmp_path):
    program, _ = build_embed(tmp_path, [prefix])
    check_embed(program, tmp_path)


@pytest.mark.skipif(not HAS_VISION, reason="built without tandem::vision")
def test_every_public_call_links_against_the_package(prefix, tmp_path):
    program = f"""
        find_package(Tandem REQUIRED)
        file(WRITE ${{CMAKE_BINARY_DIR}}/empty.cpp "")
        add_executable(calls ${{CMAKE_BINARY_DIR}}/empty.cpp)
        target_link_libraries(calls PRIVATE "{PUBLIC_CALLS}" tandem::train_vision)
    """
    outcome = find_tandem(tmp_path, [prefix], arguments="COMPONENTS train_vision", after=program)
    assert outcome.status == 0, outcome.err
    must_run(CMAKE, "--build", tmp_path / "finder-build")
    assert "tandem::vision::load_image" in must_run("nm", "-C", tmp_path / "finder-build" / "calls")


def test_the_package_has_the_headers_and_programs_and_names_no_checkout(prefix):
    def headers(*folders):
        return {path.relative_to(folder) for folder in folders for path in folder.rglob("*.h")}

    of_vision = {
        Path("tandem", name) for name in ("vision.h", "transforms.h", "train/image_data.h")
    }
    absent = set() if HAS_VISION else of_vision
    assert headers(prefix / "include") == headers(*ROOT.glob("[cr]*/include")) - absent
    programs = {"tandem", "tandem-lm", *(["tandem-images"] if HAS_VISION else [])}
    assert {path.name for path in (prefix / "bin").iterdir()} == programs
    for program in programs:
        assert "--help" in run_alone(prefix / "bin" / program, "--help").out
    for path in prefix.rglob("*.cmake"):
        text = path.read_text().replace(LIBTORCH, "")
        assert f"{ROOT}/" not in text
        assert str(prefix.parent) not in text


@pytest.mark.parametrize(
    ("libtorch", "message"),
    [
        ({"version": "2.99.0"}, f"built with libtorch {VERSION}, but {{}}/lib holds 2.99.0"),
        ({"abi": "old"}, "C++11 ABI is ON in this Tandem, but OFF in the libtorch in {}/lib"),
        ({}, "but the libtorch in {}/lib has no CUDA"),
        ({"cuda": 11}, "but the libtorch in {}/lib has CUDA 11"),
    ],
)
def test_another_libtorch_is_refused(prefix, tmp_path, libtorch, message):
    if "CUDA" in message and not HAS_CUDA:
        pytest.skip("built without CUDA")
    fake = fake_libtorch(tmp_path, **libtorch)
    outcome = find_tandem(tmp_path, [prefix, fake])
    assert outcome.status != 0
    assert message.format(fake) in outcome.err


@pytest.mark.full
def test_each_mistake_is_named_and_can_be_mended_in_the_same_build_folder(prefix, tmp_path):
    def error(prefixes=(), **options):
        outcome = find_tandem(tmp_path, [prefix, *prefixes], **options)
        assert outcome.status != 0
        return outcome.err

    fake = fake_libtorch(tmp_path, "2.99.0")
    assert "holds 2.99.0" in error([fake])
    (fake / "share/cmake/Torch").mkdir(parents=True)
    assert "holds 2.99.0" in error([fake / "share/cmake"])
    assert "holds 2.99.0" in error(before=f'set(Torch_DIR "{fake}/share/cmake/Torch")')
    assert "but OFF in this project" in error(before="add_definitions(-D_GLIBCXX_USE_CXX11_ABI=0)")
    assert "tandem::runtime needs ZLIB" in error(before="set(CMAKE_DISABLE_FIND_PACKAGE_ZLIB ON)")
    assert "no component 'audio'" in error(arguments="REQUIRED COMPONENTS audio")

    no_png = "set(CMAKE_DISABLE_FIND_PACKAGE_PNG ON)"
    message = "tandem::vision needs PNG" if HAS_VISION else "built without tandem::vision"
    assert message in error(before=no_png, arguments="REQUIRED COMPONENTS vision")
    if HAS_VISION and 'if("ON")\n    tandem_find_webp()' in CONFIG:
        no_webp = "set(CMAKE_DISABLE_FIND_PACKAGE_WebP ON)"
        assert "needs libwebp" in error(before=no_webp, arguments="REQUIRED COMPONENTS vision")
    outcome = find_tandem(
        tmp_path,
        [prefix],
        before=no_png,
        arguments="REQUIRED OPTIONAL_COMPONENTS vision",
        after='message("runtime ${Tandem_runtime_FOUND}, vision ${Tandem_vision_FOUND}")',
    )
    assert (outcome.status, outcome.err) == (0, "runtime TRUE, vision FALSE")


@pytest.mark.full
def test_another_kind_of_mpi_is_refused(prefix, tmp_path):
    # The project's MPI stays, and the package says that it was built with the other kind.
    other = shutil.copytree(prefix, tmp_path / "other", ignore=shutil.ignore_patterns("bin", "*.a"))
    (config,) = other.rglob("TandemConfig.cmake")
    config.write_text(CONFIG.replace("NOT open_mpi STREQUAL", "open_mpi STREQUAL"))
    assert "only one is Open MPI" in find_tandem(tmp_path, [other]).err


def test_the_sources_refuse_an_old_libtorch(tmp_path):
    fake = fake_libtorch(tmp_path, "2.9.1")
    outcome = configure(ROOT, tmp_path / "build", [fake])
    assert outcome.status != 0
    assert f"needs libtorch 2.10 or newer, but {fake}/lib holds 2.9.1" in outcome.err


def test_as_a_subdirectory_it_adds_only_libraries_and_installs_nothing(tmp_path):
    build = tmp_path / "build"
    (build / ".cmake/api/v1/query").mkdir(parents=True)
    (build / ".cmake/api/v1/query/codemodel-v2").touch()
    outcome = configure(ROOT / "examples/embed", build, [LIBTORCH], f"-DEMBED_TANDEM_FOLDER={ROOT}")
    assert outcome.status == 0, outcome.err
    targets = [json.loads(path.read_text()) for path in build.rglob("reply/target-*.json")]
    assert "tandem_runtime" in [target["name"] for target in targets]
    assert [target["name"] for target in targets if target["type"] == "EXECUTABLE"] == ["embed"]
    must_run(CMAKE, "--install", build, "--prefix", tmp_path / "prefix")
    assert not (tmp_path / "prefix").exists()


@pytest.mark.full
def test_the_archive_holds_what_is_installed(prefix, tmp_path):
    unpacked = unpack_archive(BUILD, tmp_path)
    assert f"-libtorch{VERSION}-" in unpacked.name
    assert must_run("diff", "-r", unpacked, prefix) == ""
    assert "usage" in run_alone(unpacked / "bin" / "tandem", "--help").out.lower()
