import sys

import pytest

from benchmarks.from_c import AARCH64, NATIVE


def _available(machine):
    if machine.missing_tools:
        pytest.skip(f"needs {' and '.join(machine.missing_tools)}, which .ci/run installs")
    return machine


@pytest.fixture
def native():
    return _available(NATIVE)


@pytest.fixture
def aarch64():
    return _available(AARCH64)


@pytest.fixture(params=["native", "aarch64"])
def machine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # A script adds its folder.
