"""Each transport's sender on fake CUDA tensors. The recipes in test_rehearsal.py have only `ipc`."""

import pytest

from tests.gpu.rehearsal_cases import MODELS, on_ranks
from tests.gpu.test_rehearsal import assert_sound, rehearse_cases

pytestmark = [pytest.mark.long, pytest.mark.slow]

MOE = MODELS["GLM-4.7-Flash"]
TWO_NODES = ["cluster.nodes=2", "parallel={pp: 2, ep: 2}"]
APART = ["rollout={placement: disaggregated, engines: 2}", *TWO_NODES]
CASES = {
    "ipc, across two nodes": on_ranks(2, MOE, *TWO_NODES, "rollout={tp: 2, ep: 2, engines: 2}"),
    "group": on_ranks(3, MOE, *APART),
    "delta": on_ranks(3, MOE, *APART, "rollout.sync=delta"),
    "disk": on_ranks(2, MOE, "parallel={tp: 2, ep: 2}", "rollout.sync=disk"),
}


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory):
    return rehearse_cases(CASES, tmp_path_factory)


@pytest.mark.parametrize("name", CASES)
def test_each_send_meets_its_receive_and_the_peak_is_as_planned(name, rehearsed):
    assert_sound(rehearsed[name])
