"""A short soak. tests/integration/test_soak.py shows that its audit can fail."""

import sys

import pytest

from tests.support.harness import ROOT, run


@pytest.mark.slow
def test_a_short_soak_accounts_for_every_prompt(tmp_path):
    options = ["--faults=4", "--seed=2", "--mode=async", "--hang-seconds=15"]
    result = run([sys.executable, "-m", "benchmarks.soak", tmp_path / "soak", *options], cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "faults: 4\n" in result.stdout
