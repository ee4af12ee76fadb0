"""NVRTC finds its builtins on a host that has no CUDA toolkit in the loader's cache."""

import os
import re

import pytest
from conftest import BIN, run_alone


def without_toolkit(program, *options):
    loader = re.search(r"/\S*ld-linux\S*", run_alone("ldd", BIN / program).out)[0]
    environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    return run_alone(loader, "--inhibit-cache", *options, BIN / program, env=environment)


def test_a_program_that_links_tandem_can_compile():
    outcome = without_toolkit("uses-nvrtc")
    assert (outcome.status, outcome.out) == (0, "NVRTC_SUCCESS\n")


@pytest.mark.parametrize("program", ["tandem", "tandem-lm", "test-runtime"])
def test_the_programs_load_them_and_libtorchs_kernels_at_their_start(program):
    libraries = without_toolkit(program, "--list").out
    assert re.search(r"libnvrtc-builtins\S+ => /", libraries)
    assert "libtorch_cuda.so => /" in libraries
