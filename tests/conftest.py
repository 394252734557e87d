"""Settings and fixtures for all the tests."""

import os
import shutil

import pytest
from hypothesis import settings

from support import run

os.environ.setdefault("OMP_NUM_THREADS", "1")  # pytest's workers already fill the cores
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Skip the tests that have the marker `cuda`, if there is no CUDA device."""
    if cuda_tests := [item for item in items if item.get_closest_marker("cuda")]:
        import torch  # It takes seconds to load, and many test files do not need it.

        if not torch.cuda.is_available():
            for item in cuda_tests:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def small_db(tmp_path_factory):
    """A small database that all the tests share, so none may change it."""
    path = tmp_path_factory.mktemp("databases") / "small"
    options = ["--sample", 300, "--vectors", 500, "--no-confirm", "--seed", 5]
    assert run("extract", "fma_e4m3", "fma_bf16", *options, "--out", path).exit_code == 0
    return path


@pytest.fixture
def own_db(small_db, tmp_path):
    """A copy of `small_db` that the test may change."""
    return shutil.copytree(small_db, tmp_path / "db")
