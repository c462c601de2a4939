"""The embedded engine's CUDA graphs on fake CUDA tensors: what is captured, the counts, and the memory."""

import json
import sys
from functools import partial
from unittest import mock

import pytest

from benchmarks.rehearsal.driver import load_driver

pytestmark = pytest.mark.long

KINDS = ["Gemma 2", "gpt-oss", "GLM-4.7-Flash", "Qwen3-Next"]
LIMITS = {"no limit": {}, "top-k": {"top_k": 20}, "top-p": {"top_p": 0.9}}
FAULTS = {
    "a number read on the host": "the host waits for the GPU",
    "a copy to the host": "the host waits for the GPU",
    "a copy from pageable memory": "copies between the host and the GPU",
    "a selection by a mask": "a shape that depends on values",
    "a weight that moves": "has been freed or has moved",
    "experts on an A100": "reads its offsets on the host",
}


@pytest.fixture(scope="module")
def rehearsed():
    from tests.support.harness import ROOT, run  # It imports torch, which the rehearsal's process must do later.

    result = run([sys.executable, "-m", __name__], cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1]) | {"log": result.stderr}


@pytest.mark.parametrize("name", [*KINDS, *LIMITS])
def test_a_token_takes_one_graph_and_a_weight_sync_needs_no_new_one(rehearsed, name):
    counts = rehearsed[name]["a_token"]
    assert (rehearsed[name]["captures"], counts["graphs"]) == (0, 1)
    assert counts["other_launches"] < 1
    assert 0 < counts["blocking_copies"] <= 1 / 8


@pytest.mark.parametrize(("name", "reason"), [("fp32", "needs bf16"), ("A100", "compute capability 9 or 10")])
def test_experts_without_a_grouped_kernel_decode_in_batches(rehearsed, name, reason):
    assert (rehearsed[name]["decoding"], rehearsed[name]["a_token"]["graphs"]) == ("batches", 0)
    assert rehearsed["log"].count(reason) == 1


def test_the_config_key_turns_graphs_off(rehearsed):
    assert rehearsed["by cuda_graphs"] == {"true": "graphs", "false": "batches"}


@pytest.mark.parametrize("name", FAULTS)
def test_the_stand_in_refuses_what_a_gpu_would(rehearsed, name):
    assert FAULTS[name] in rehearsed[name]


@pytest.mark.parametrize("name", LIMITS)
def test_the_plan_covers_what_the_engine_keeps(rehearsed, name):
    """The plan allows for more than the rehearsal sees, such as the scratch memory of a sort."""
    figures = rehearsed[name]
    beside_weights = figures["kept_bytes"] - figures["plan"]["weight_bytes"]
    planned = figures["planned_bytes"] - figures["plan"]["weight_bytes"]
    assert beside_weights <= planned < 2.5 * beside_weights


def faults():
    import torch

    from rollout.embedded import Decoder

    def in_step(fault, logits=Decoder.logits):
        return mock.patch.object(Decoder, "logits", lambda self, hidden: (fault(hidden), logits(self, hidden))[1])

    def publish_a_copy(self, fused, whole, publish=Decoder._publish):
        publish(self, fused, whole.clone())

    return {
        "a number read on the host": in_step(lambda hidden: hidden.sum().item()),
        "a copy to the host": in_step(lambda hidden: hidden.cpu()),
        "a copy from pageable memory": in_step(lambda hidden: torch.ones(3).to(hidden.device, non_blocking=True)),
        "a selection by a mask": in_step(lambda hidden: hidden[hidden > 0]),
        "a weight that moves": mock.patch.object(Decoder, "_publish", publish_a_copy),
        "experts on an A100": mock.patch("rollout.embedded.engine.capture_obstacle", lambda _: None),
    }


def rehearse():
    import torch

    from benchmarks.rehearsal.decoding import Load, fake_gpu, rehearse_decoding
    from benchmarks.rehearsal.fake_graphs import CaptureError
    from megatron_rl.cli.arguments import NO_DATA
    from megatron_rl.config import load_config
    from megatron_rl.runtime.devices import known_device
    from megatron_rl.tools.plan.plan import plans_of
    from megatron_rl.trainer.engines import embedded_engine
    from tests.gpu.rehearsal_cases import MODELS
    from tests.support.rehearsal_runner import shape_of

    h100, a100 = known_device("H100"), known_device("A100")
    short = partial(Load, prompts=2, group_size=4, prompt_tokens=9, new_tokens=32)
    models = {name: shape_of(MODELS, 2, name) for name in KINDS}
    results = {name: rehearse_decoding(model, h100, short()) for name, model in models.items()}
    moe = shape_of(MODELS, 1, "gpt-oss")
    results["fp32"] = rehearse_decoding(moe, h100, short(dtype="float32", new_tokens=3))
    results["A100"] = rehearse_decoding(moe, a100, short(new_tokens=3))
    for name, fault in faults().items():
        with fault, pytest.raises(CaptureError) as caught:
            rehearse_decoding(moe, a100 if "A100" in name else h100, short())
        results[name] = str(caught.value)
    del caught

    dense = shape_of({}, 1, "Qwen/Qwen2.5-7B")

    def plan_with(**rollout):
        rollout |= {"engine": "embedded", "prompts": 2, "group_size": 4, "max_new_tokens": 32}
        overrides = [f"rollout={json.dumps(rollout)}", "data.max_prompt_tokens=9", "router.replay=none"]
        return plans_of(load_config("one-gpu", overrides, NO_DATA), dense, h100)["run"]

    for name, limits in LIMITS.items():
        plan = plan_with(**limits).figures()
        planned = {"plan": plan["engine"], "planned_bytes": plan["bytes_by_pipeline_rank"][0]["engine"]}
        results[name] = rehearse_decoding(dense, h100, short(**limits)) | planned
    results["by cuda_graphs"] = {}
    for value in (True, False):
        with fake_gpu(h100):
            engine = embedded_engine(plan_with(cuda_graphs=value).footprint.run_spec)
            engine.load_weights([(name, torch.empty(each.shape, device="cuda"))] for name, each in dense.table.items())
            results["by cuda_graphs"][value] = engine.decoding
    return results


if __name__ == "__main__":
    load_driver()
    print(json.dumps(rehearse()))
