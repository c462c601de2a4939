"""The FP8 weight stream on fake CUDA tensors, by each transport."""

from dataclasses import replace

import pytest

from megatron_rl.cli.arguments import NO_DATA
from megatron_rl.config import load_config
from megatron_rl.runtime.devices import known_device
from megatron_rl.tools.plan.plan import plans_of
from tests.gpu import test_sync_rehearsal
from tests.gpu.rehearsal_cases import on_ranks
from tests.gpu.test_rehearsal import assert_sound, rehearse_cases
from tests.support.rehearsal_runner import shape_of

pytestmark = [pytest.mark.long, pytest.mark.slow]

WORKSPACE_BYTES = 160 << 20  # Transformer Engine's.
IN_FP8 = "rollout.quantization=fp8"
CASES = {name: replace(case, overrides=[*case.overrides, IN_FP8]) for name, case in test_sync_rehearsal.CASES.items()}
CASES["LoRA"] = on_ranks(2, test_sync_rehearsal.MOE, IN_FP8, "parallel={tp: 2, ep: 2}", "model.lora.rank=16")
CASES["many rounds"] = on_ranks(
    3,
    test_sync_rehearsal.MOE | {"n_routed_experts": 128},
    IN_FP8,
    "rollout.placement=disaggregated",
    "parallel={tp: 2, ep: 2}",
)


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory):
    return rehearse_cases(CASES, tmp_path_factory)


@pytest.mark.parametrize("name", CASES)
def test_each_send_meets_its_receive_and_the_peak_is_as_planned(name, rehearsed):
    assert_sound(rehearsed[name])


def test_the_sync_needs_no_more_than_the_plan_gives_it(rehearsed):
    """An update has the higher peak, which would hide a sync that is counted too low."""
    case = CASES["many rounds"]
    config = load_config(case.recipe, case.overrides, NO_DATA)
    model = shape_of({config.model.path: case.model}, case.layers, config.model.path)
    planned = plans_of(config, model, known_device("H100"))["run"].footprint.weight_stream.peak(config.parallel)
    figures = rehearsed["many rounds"]
    [rank] = figures["plan"]["bytes_by_pipeline_rank"]
    beside = rank["weights"] + rank["gradients"] + rank["optimizer"] + WORKSPACE_BYTES
    assert 0.5 * planned < figures["peak_bytes_by_phase"]["weight sync"] - beside <= planned
