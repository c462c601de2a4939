import os
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"only gpu tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Makes a random model of a family, once for each set of arguments. Tests must not change the folder."""

    @cache
    def make(family, **changes):
        return tiny.write_model(tmp_path_factory.mktemp(family), family, **changes)

    return make


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("MEGATRON_RL_TEST_DATA")
    if not folder:
        pytest.skip("MEGATRON_RL_TEST_DATA does not name the folder of public data sets")
    return Path(folder)
