"""The FP8 weight stream on fake CUDA tensors, by each transport."""

import json
import sys
from dataclasses import asdict, replace

import pytest

from tests.gpu import test_sync_rehearsal
from tests.gpu.rehearsal_cases import on_ranks
from tests.gpu.test_rehearsal import assert_sound
from tests.support.harness import ROOT, run

pytestmark = [pytest.mark.long, pytest.mark.slow]

IN_FP8 = "rollout.quantization=fp8"
CASES = {name: replace(case, overrides=[*case.overrides, IN_FP8]) for name, case in test_sync_rehearsal.CASES.items()}
CASES["LoRA"] = on_ranks(2, test_sync_rehearsal.MOE, IN_FP8, "parallel={tp: 2, ep: 2}", "model.lora.rank=16")


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rehearsal")
    (folder / "cases").write_text(json.dumps({name: asdict(case) for name, case in CASES.items()}))
    runner = [sys.executable, "-m", "tests.support.rehearsal_runner"]
    result = run([*runner, folder / "cases", folder / "results"], 3600, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "results").read_text())


@pytest.mark.parametrize("name", CASES)
def test_each_send_meets_its_receive_and_the_peak_is_as_planned(name, rehearsed):
    assert_sound(rehearsed[name])
