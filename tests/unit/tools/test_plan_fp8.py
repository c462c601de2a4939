"""FP8 rollouts before a run starts: what is refused, what `plan` counts, and what SGLang makes of the arguments."""

import json
from dataclasses import replace

import pytest

from megatron_rl.cli.arguments import NO_DATA
from megatron_rl.config import load_config
from megatron_rl.runtime.devices import known_device
from megatron_rl.runtime.hardware import Hardware
from megatron_rl.runtime.run_spec import resolve_run_spec
from megatron_rl.tools.plan.plan import plans_of
from megatron_rl.tools.plan.shapes import published_shape
from megatron_rl.workers.server_args import resolve_server_args
from moe.errors import InputError
from moe.opening import open_model
from tests.support.fp8_models import FP8, blocky, quantized
from tests.support.harness import BASE_CONFIG, command, configure, planned
from tests.support.references import stored_tensors
from tests.unit.workers.test_server_args import run_specs

IN_FP8 = "rollout.quantization=fp8"
SGLANG = {"rollout.engine": "sglang"}
QWEN = "qwen3-30b-a3b-8gpu"
QWEN_PARAMETERS = 30_532_122_624


def plan_of(recipe, *overrides):
    config = load_config(recipe, list(overrides), NO_DATA)
    return plans_of(config, published_shape(config.model.source), known_device("H100"))["run"].figures()


@pytest.mark.parametrize(
    ("family", "changes", "overrides", "message"),
    [
        ("gpt_oss", {}, [], "SGLang's GptOss loads no FP8 experts. Set rollout.quantization=null"),
        ("llama", {"hidden_size": 192}, [], "its hidden size of 192 is no multiple of FP8's blocks of 128"),
        ("ling_lite", {"moe_intermediate_size": 64}, [], "its experts' width of 64 is no multiple"),
        ("ling_lite", {}, ["rollout.tp=2"], "cuts their width of 128 into 2. Set rollout.ep=2"),
        ("llama", {"intermediate_size": 384}, ["rollout.tp=2"], "Choose a rollout.tp that divides 3"),
    ],
)
def test_plan_and_train_refuse_what_cannot_be_fp8(family, changes, overrides, message, tiny_model, tmp_path):
    model = blocky(tiny_model, family, **changes)
    words = [BASE_CONFIG, f"model.path={model}", f"trainer.output_dir={tmp_path}", "rollout.engine=sglang", IN_FP8]
    for name in ("plan", "train"):
        result = command(name, *words, *overrides)
        assert result.returncode != 0
        assert message in " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("gpu", "arguments", "message"),
    [
        ("NVIDIA A100-SXM4-80GB", {}, "needs a GPU with FP8 arithmetic, .* and the A100 has none"),
        ("NVIDIA B200", {"fp8-gemm-backend": "deep_gemm"}, "powers of two.* Leave fp8_gemm_backend unset"),
        ("NVIDIA B200", {"moe_runner_backend": "deep_gemm"}, "Leave moe_runner_backend unset"),
    ],
)
def test_a_gpu_or_a_kernel_that_takes_no_sync_is_refused(gpu, arguments, message, tiny_model):
    folder = blocky(tiny_model, "ling_lite")
    config = configure(folder, SGLANG | FP8 | {"rollout.server_args": arguments})
    hardware = Hardware.assumed(on_gpu=True)
    resolve_run_spec(config, open_model(folder), replace(hardware, name="NVIDIA H100 80GB HBM3"), 1)
    with pytest.raises(InputError, match=message):
        resolve_run_spec(config, open_model(folder), replace(hardware, name=gpu), 1)


def test_a_servers_weights_are_the_size_of_the_fp8_checkpoint(tiny_model):
    folder = blocky(tiny_model, "deepseek_v3")
    tensors = stored_tensors(folder)
    in_server = planned(configure(folder, SGLANG | FP8), 1)["engine"]["weight_bytes"]
    assert in_server == sum(each.nbytes for each in quantized(tensors).values())
    embedded = planned(configure(folder, FP8), 1)["engine"]["weight_bytes"]
    assert embedded == sum(each.nbytes for each in tensors.values())


def test_the_cache_gets_what_fp8_frees_and_the_flags_are_shown():
    plain, fp8 = (plan_of(QWEN, "rollout={tp: 4, ep: 4, engines: 2}", *more) for more in ([], [IN_FP8]))
    projections = 48 * (128 * 3 * 768 * 2048 + 2 * 2048 * (4096 + 512))
    freed = (projections - 4 * projections // 128**2) / 4
    assert plain["engine"]["weight_bytes"] - fp8["engine"]["weight_bytes"] == freed
    more_tokens = fp8["engine"]["cache_tokens"] - plain["engine"]["cache_tokens"]
    assert more_tokens == pytest.approx(freed / plain["engine"]["cache_bytes_a_token"], abs=1)
    flags = dict(word.partition("=")[::2] for word in fp8["server_args"])
    assert (flags["--quantization"], flags["--load-format"]) == ("fp8", "dummy")
    assert json.loads(flags["--json-model-override-args"])["quantization_config"]["weight_block_size"] == [128, 128]


def test_host_memory_has_the_sampling_masks():
    def masks(*overrides):
        plan = plan_of("one-gpu", *overrides)
        tokens = plan["step"]["responses"] * plan["step"]["response_tokens"]
        return plan["host_bytes_a_node"].get("sampling masks", 0) / tokens / 3

    assert masks() == 0
    assert masks("rollout.top_k=500") == 4 + 4 * 500
    assert masks("rollout.top_p=0.9") == masks("rollout.top_p=0.9", "rollout.top_k=500") == 4 + 4 * 64


def test_host_memory_has_the_copies_for_deltas():
    def host(*overrides, sync="delta", tp=1):
        servers = f"rollout={{placement: disaggregated, sync: {sync}, tp: {tp}, ep: {tp}, engines: {8 // tp}}}"
        return plan_of(QWEN, "cluster.nodes=2", servers, *overrides)["host_bytes_a_node"]

    one_server = host(tp=8)
    assert one_server["trainer's copy for deltas"] == 2 * QWEN_PARAMETERS
    # With eight copies, the servers' node is the fuller one.
    without_offload = "optimizer.offload=false"
    assert host(without_offload)["servers' copies for deltas"] == 8 * 2 * QWEN_PARAMETERS
    assert host(without_offload, IN_FP8)["servers' copies for deltas"] == pytest.approx(8.17 * QWEN_PARAMETERS, 0.01)
    assert not any("delta" in part for part in host(sync="group"))


LAYOUTS = {
    "qwen3-30b-a3b": "{tp: 4, ep: 4, engines: 16}",
    "deepseek-v3": "{engines: 8, tp: 32, dp: 16, ep: 32, max_batch: 2048}",
    "ling-lite-1.5-8gpu": "{tp: 2, ep: 2, engines: 4}",
    "moonlight": "{tp: 2, ep: 2, engines: 4}",
    "glm-4.5-air": "{tp: 8, ep: 8, engines: 8}",
    "qwen3.5-35b-a3b": "{tp: 2, ep: 2, engines: 32}",
    "rlpr-llama": "{tp: 2, engines: 4}",
    "rlpr-qwen": "{tp: 1, engines: 8}",
    "rlpr-gemma": "{tp: 1, engines: 8}",
}


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["H100", "B200", "L40S"])
def test_sglang_builds_each_recipes_fp8_model_for_a_gpu(gpu):
    asked = [run_specs(name, IN_FP8, f"rollout={layout}", gpu=gpu)[0] for name, layout in LAYOUTS.items()]
    # SGLang would choose DeepGEMM, which only the server itself can tell.
    asked += run_specs("moonlight", IN_FP8, "rollout={tp: 1, ep: 1, server_args: {fp8_gemm_backend: null}}", gpu=gpu)
    *resolutions, left_to_sglang = resolve_server_args(asked, gpu)
    for name, resolution in zip(LAYOUTS, resolutions, strict=True):
        assert (name, resolution.refusal, resolution.unchecked) == (name, None, None)
        assert resolution.settings["quantization"] == "fp8"
    assert ("DeepGEMM needs requantised weights" in str(left_to_sglang.refusal)) == (gpu == "B200")
