"""The CPU kernels with the tiles of AVX-512 and of NEON, on a machine that may have neither, and built by Clang."""

import platform
import shutil

import pytest

from marin_assets_tests.lm.test_cpu_kernels import KERNEL_TESTS
from marin_assets_tests.support.project import CHECKOUT


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are those of x86")
@pytest.mark.parametrize(
    "compiler",
    ["c++ -mfma -DWITH_LANES=16", "c++ -mfma -DWITH_LANES=4", "clang++ -march=native"],
    ids=["AVX-512's tiles", "NEON's tiles", "Clang"],
)
def test_the_kernels_are_right(project, monkeypatch, compiler):
    if not shutil.which(program := compiler.split()[0]):
        pytest.skip(f"needs {program}")
    monkeypatch.setenv("CXX", compiler)
    project.command("pytest", "-q", *KERNEL_TESTS, cwd=CHECKOUT)
