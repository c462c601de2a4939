"""`megatron-rl plan`, against published counts and real ranks; and the figures that each step logs."""

import copy
import json
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.allocations import peak_tensor_bytes
from megatron_rl.batching.planning import SequenceLengths
from megatron_rl.cli.arguments import NO_DATA
from megatron_rl.config import load_config
from megatron_rl.runtime.devices import find_device
from megatron_rl.runtime.flops import Costs
from megatron_rl.tools.plan import shapes
from megatron_rl.tools.plan.plan import plans_of
from moe.errors import ModelError
from moe.families import read_config
from moe.opening import open_model
from rollout.types import Sample
from tests.support.forked import forked_ranks
from tests.support.harness import command, configure, gpu_recipes, planned, start_policy


@pytest.fixture
def offline(monkeypatch):
    """The published shapes stand in for the hub's configs."""
    monkeypatch.setattr(shapes, "open_model", shapes.published_shape)


def test_the_json_says_when_the_hub_did_not_supply_the_config(monkeypatch):
    def refuse(source):
        raise ModelError(f"{source} is out of reach")

    monkeypatch.setattr(shapes, "open_model", refuse)
    plan = plan_of("one-gpu")
    [warning] = plan["warnings"]
    assert plan["fits"]
    assert "the hub did not supply ibm-granite/" in warning
    assert "placeholders" in warning


def test_ling_lites_counts_are_exact(offline):
    shown = command("plan", "ring-lite", "--gpus", 256, "--gpu", "H800").stdout
    assert "16,801,974,272, with 2,753,153,024 active" in shown


@pytest.mark.parametrize("name", [name for name in shapes.PUBLISHED if not name.startswith("inclusionAI")])
def test_other_counts_are_those_of_transformers(name):
    """A vision tower is not trained, and is not counted."""
    counts = transformers_parameters(name)
    expected = sum(count for key, count in counts.items() if ".visual." not in key)
    assert Costs.of(read_config(shapes.PUBLISHED[name], name)[0]).parameters == expected


@cache
def transformers_parameters(name):
    fields = copy.deepcopy(shapes.PUBLISHED[name])
    kind = getattr(transformers, fields["architectures"][0])
    with torch.device("meta"):
        return {key: each.numel() for key, each in kind(kind.config_class(**fields)).named_parameters()}


@pytest.mark.parametrize("name", gpu_recipes())
def test_each_gpu_recipe_fits_its_hardware(name, offline):
    config = load_config(name, [], NO_DATA)
    for stage in json.loads(command("plan", name, "--gpu", config.cluster.gpu or "H800", "--json").stdout).values():
        if not config.model.path.startswith("inclusionAI"):
            counts = transformers_parameters(config.model.path)
            assert stage["parameters"] == sum(count for key, count in counts.items() if ".visual." not in key)
        assert stage["problems"] == stage["warnings"] == []
        assert (
            stage["layout"] | {"bytes": max(sum(rank.values()) for rank in stage["bytes_by_pipeline_rank"])}
            in (stage["layouts_that_fit"])
        )


@pytest.mark.parametrize(
    ("recipe", "name", "sizes"),
    [("qwen3-30b-a3b", "Qwen/Qwen3-30B-A3B", (2, 2, 8)), ("rlpr-qwen", "Qwen/Qwen2.5-7B", (2, 2, 1))],
)
def test_layouts_hold_their_share_of_transformers_parameters(offline, recipe, name, sizes):
    fields = shapes.PUBLISHED[name]
    counts = transformers_parameters(name)
    experts = sum(count for key, count in counts.items() if ".experts." in key)
    unsplit = sum(count for key, count in counts.items() if key.endswith(("norm.weight", "mlp.gate.weight")))
    split = sum(counts.values()) - experts - unsplit

    def state_bytes(ranks, tp, pp, ep):
        """Summed over pipeline ranks: bf16 weights, fp32 gradients, and AdamW's three fp32 tensors, sharded."""
        held = unsplit + split // tp + experts // ep
        return {
            "weights": 2 * held,
            "gradients": 4 * held,
            "optimizer": 12 * (tp * unsplit + split + experts) * pp / ranks,
        }

    tp, pp, ep = sizes
    plan = plan_of(recipe, "--gpu", "H800", f"parallel={{tp: {tp}, pp: {pp}, cp: 1, ep: {ep}}}")
    for use, expected in state_bytes(plan["ranks"], tp, pp, ep).items():
        assert sum(rank[use] for rank in plan["bytes_by_pipeline_rank"]) == pytest.approx(expected, abs=2), use
    assert plan["layouts_that_fit"]
    for layout in plan["layouts_that_fit"]:
        tp, pp, cp, ep = (layout[size] for size in ("tp", "pp", "cp", "ep"))
        assert plan["ranks"] % (tp * cp * pp) == plan["ranks"] % (ep * pp) == 0
        assert fields["num_attention_heads"] % tp == fields.get("num_experts", 1) % ep == 0
        assert sum(state_bytes(plan["ranks"], tp, pp, ep).values()) / pp < layout["bytes"] < 80 * 2**30


def plan_of(recipe, *arguments):
    result = command("plan", recipe, "--json", *arguments)
    [plan] = json.loads(result.stdout).values()
    assert result.returncode == command("plan", recipe, *arguments).returncode == (0 if plan["fits"] else 1)
    return plan


def test_qwen_fits_one_node_only_with_its_optimizer_in_host_memory(offline):
    assert not plan_of("qwen3-30b-a3b-8gpu", "optimizer.offload=false")["fits"]
    plan = plan_of("qwen3-30b-a3b-8gpu", f"cluster.host_gib={650e9 / 2**30}")
    assert plan["fits"]
    # The master weights and moments once, and bf16 weights and a reference at least once.
    assert plan["host_bytes_a_node"]["offloaded tensors"] > (12 + 2 + 2) * 30_532_122_624


def test_host_memory_has_the_routes_that_each_server_rank_pins(offline):
    plan = plan_of("qwen3-30b-a3b-8gpu")
    # SGLang's BaseHostCache is an int32 tensor of [cached tokens, 48 layers, 8 experts], on each of the 8 GPUs.
    one_rank = torch.empty(plan["engine"]["cache_tokens"], 48, 8, dtype=torch.int32, device="meta")
    assert plan["host_bytes_a_node"]["servers' routes"] == 8 * one_rank.nbytes > 20 * 2**30
    unrecorded = plan_of("one-gpu", "router={replay: none, compare_with_engine: false}")
    assert "servers' routes" not in unrecorded["host_bytes_a_node"]


@pytest.mark.parametrize("gpu", ["RTX4090", "H100"])
def test_the_given_memory_decides_the_servers_fraction_and_cache(offline, gpu):
    plan = plan_of("one-gpu", "optimizer.offload=true", "--gpu", gpu, "--memory", 24)
    assert "--mem-fraction-static=0.51" in plan["server_args"]
    engine = plan["engine"]
    taken = engine["weight_bytes"] + engine["cache_tokens"] * engine["cache_bytes_a_token"]
    assert taken == pytest.approx(0.51 * 24 * 2**30, rel=1e-4)


def figures_of(recipe, *overrides, gpu="H100"):
    """Without the command, which takes longer for a large model."""
    config = load_config(recipe, list(overrides), NO_DATA)
    return plans_of(config, shapes.published_shape(config.model.path), find_device(gpu))["run"].figures()


def test_deepseeks_engine_holds_latents_and_their_projections_on_every_gpu():
    counts = transformers_parameters("deepseek-ai/DeepSeek-V3")
    unsplit = ("norm.weight", "mlp.gate.weight", "q_a_proj.weight", "kv_a_proj_with_mqa.weight")

    def ranks_that_split(key, tp, dp):
        if key.endswith(unsplit):
            return 1
        return tp // dp if "self_attn" in key or "embed_tokens" in key else tp

    for tp, dp in ((8, 1), (32, 8)):
        plan = figures_of("deepseek-v3", f"rollout={{engines: 8, tp: {tp}, dp: {dp}}}", gpu="H200")
        engine = plan["engine"]
        on_a_gpu = sum(count / ranks_that_split(key, tp, dp) for key, count in counts.items())
        assert engine["weight_bytes"] == pytest.approx(2 * on_a_gpu, rel=1e-5)
        assert engine["cache_bytes_a_token"] == 61 * (512 + 64) * 2
        assert engine["sequences"] == dp * (engine["cache_tokens"] // engine["longest"])
        assert ("cache has no room" in " ".join(plan["problems"])) == (tp == 8)
    assert {"--tp-size=32", "--nnodes=4", "--attn-dp-size=8"} < set(plan["server_args"])


@pytest.mark.parametrize(
    ("recipe", "settings", "values"),
    [
        ("gpt-oss-20b", "{}", (12 + 0.8 * 12) * 4 * 64),
        ("gpt-oss-20b", "{swa_full_tokens_ratio: 0.25}", (12 + 3) * 4 * 64),
        ("gpt-oss-20b", "{disable_hybrid_swa_memory: true}", 24 * 4 * 64),
        ("rlpr-gemma", "{}", 26 * 4 * 256),
    ],
)
def test_windows_shrink_the_cache_where_sglang_gives_them_a_pool_of_their_own(recipe, settings, values):
    engine = figures_of(recipe, f"rollout.server_args={settings}")["engine"]
    assert engine["cache_bytes_a_token"] == pytest.approx(2 * 2 * values, abs=1)


def test_the_embedded_engine_of_a_model_with_only_linear_attention_is_planned_by_its_states(tiny_model):
    folder = tiny_model("qwen3_5", full_attention_interval=4)
    plan = planned(configure(folder), ranks=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    cache = transformers.DynamicCache(config=model.config)
    for layer in model.model.layers:  # The whole model asks its cache for a length, which only full attention has.
        layer.linear_attn(torch.zeros(2 * 4, 9, model.config.hidden_size), cache_params=cache)
    # transformers also keeps the convolution's oldest input, which no later token reads.
    held = sum(layer.recurrent_states[0].nbytes + layer.conv_states[0][..., 1:].nbytes for layer in cache.layers)
    assert (plan["engine"]["cache_bytes_a_token"], plan["engine"]["state_bytes"]) == (0, held)
    assert plan["bytes_by_pipeline_rank"][0]["engine"] == 4 * model.num_parameters() + held


def test_suggested_layouts_respect_the_limits_of_linear_attention_and_fp8():
    wide = ["cluster={nodes: 2, gpus_per_node: 32}"]
    layouts = figures_of("qwen3.5-35b-a3b", *wide)["layouts_that_fit"]
    assert max(layout["tp"] * layout["cp"] for layout in layouts) == 16  # It has 16 linear key heads.
    in_fp8 = figures_of("qwen3.5-35b-a3b", "model.megatron.fp8=hybrid")["layouts_that_fit"]
    assert {layout["tp"] for layout in in_fp8} == {1, 2, 4}
    assert (
        "cannot split experts that have biases" in figures_of("gpt-oss-20b", "parallel={ep: 4, etp: 2}")["problems"][0]
    )


def test_an_fp32_runs_servers_are_planned_in_bf16(offline):
    assert plan_of("one-gpu", "model.dtype=float32")["engine"] == plan_of("one-gpu")["engine"]


@pytest.mark.parametrize(
    "arguments", [["--gpu", "A100-40GB"], ["optimizer.offload=true", "--gpu", "RTX-4090", "--memory", 23.5]]
)
def test_the_recipe_for_one_gpu_fits_the_gpus_that_it_names(offline, arguments):
    assert plan_of("one-gpu", *arguments)["fits"]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["rollout={engines: 1, tp: 16}"], "There is room for 0"),
        (["cluster.nodes=3", "rollout={engines: 2, tp: 16}"], "There is room for 1"),
        (["rollout={engines: 4, tp: 2, placement: disaggregated}"], "That leaves 0 for the trainer"),
        (["cluster={nodes: 4, gpus_per_node: 6}", "rollout={engines: 5, tp: 4}"], "There is room for 4"),
        (["rollout.engines=5"], "There is room for 4"),
        (["--memory", 4, "rollout={engines: 1, tp: 8}"], "Raise rollout.tp, which may exceed"),
        (["--memory", 44, "rollout={tp: 1, server_args: {mem_fraction_static: 0.9}}"], "a weight sync needs"),
        (["cluster.host_gib=256"], "GiB of host memory, and cluster.host_gib is 256"),
        (["cluster.gpu=L40S"], "and has 44.4"),
    ],
)
def test_a_run_that_does_not_fit_exits_with_1_and_says_why(offline, arguments, problem):
    assert problem in " ".join(plan_of("ling-lite-1.5-8gpu", *arguments)["problems"])


@pytest.mark.parametrize(
    ("arguments", "nodes"),
    [
        (["cluster.nodes=2"], 2),
        (["cluster.nodes=4", "rollout.placement=disaggregated", "launcher.name=ray"], 2),
        (["cluster.nodes=4", "rollout.placement=disaggregated"], 4),
    ],
)
def test_an_engine_spans_nodes(offline, arguments, nodes):
    plan = plan_of("ling-lite-1.5-8gpu", "rollout={engines: 1, tp: 16, ep: 16}", *arguments)
    assert plan["fits"]
    assert f"--nnodes={nodes}" in plan["server_args"]


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        (["rollout.engines=1"], "6 GPUs are idle during generation, since they have no engine. Set rollout.engines=4"),
        (["--gpus", 32], "24 GPUs are idle during generation"),
        (["cluster.nodes=2", "launcher={name: ray, workers: 8}"], "8 of the 16 GPUs are idle throughout"),
        (["cluster.nodes=2", "launcher.name=ray", "rollout.placement=disaggregated"], "idle in turn"),
        (["rollout={engine: embedded, engines: 1, tp: 1}"], "7 GPUs are idle during generation"),
        (["algorithm.token_budget=16384"], "6 GPUs are idle during training: an update has 2 responses"),
        (["slurm.save_seconds=60"], "more than slurm.save_seconds=60"),
    ],
)
def test_idle_gpus_and_a_hurried_save_draw_a_warning(offline, arguments, warning):
    [said] = plan_of("ling-lite-1.5-8gpu", *arguments)["warnings"]
    assert warning in said
    assert f"Warning: {said}" in command("plan", "ling-lite-1.5-8gpu", *arguments).stdout


def test_only_a_stage_that_starts_servers_has_their_arguments(offline):
    changes = ["stages.sft.data.eval=null", "rollout.server_args.page_size=16"]
    plans = json.loads(command("plan", "dense-7b", "--json", *changes).stdout)
    assert "server_args" not in plans["sft"]
    words = plans["math"]["server_args"]
    assert {"--page-size=16", "--enable-memory-saver", "--cuda-graph-backend-prefill=disabled"} < set(words)
    assert not any("key" in word for word in words)


def test_a_cpu_plan_is_for_the_ranks_that_would_run():
    assert "Trainer: 1 rank, " in command("plan", "ring-lite-mini", "--gpu", "cpu").stdout


def test_what_does_not_fit_says_why_and_what_would(offline):
    def problems(*arguments):
        plan = json.loads(command("plan", "ling-lite-1.5-8gpu", "--json", *arguments).stdout)["run"]
        return " ".join(plan["problems"]), plan

    said, plan = problems("parallel.ep=1")
    assert "a rank needs" in said
    assert min(layout["ep"] * layout["pp"] for layout in plan["layouts_that_fit"]) > 1
    assert "does not divide" in problems("parallel.tp=3")[0]
    assert "cache has no room" in problems("--gpu", "A100-40GB", "rollout.tp=1")[0]
    assert plan["engine"]["cache_bytes_a_token"] == 28 * 2 * 2 * 128 * 2  # Layers, K and V, half the heads, bf16.
    assert plan["step"]["route_bytes"] == 256 * (2048 + 8192 - 1) * 28 * 6
    assert command("plan", "ring-lite", "--gpu", "Z9").returncode == 2


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("qwen3_moe", {}),
        ("qwen3", {"data.max_prompt_tokens": 448, "rollout": {"max_new_tokens": 18, "group_size": 32}}),
        ("ling_lite", {"trainer.recompute": True}),
        ("ling_lite", {"trainer.recompute": True, "model.megatron": {"recompute_method": "block"}}),
        ("ling_2", {"model.dtype": "bfloat16"}),
        *(
            pytest.param(family, {}, marks=pytest.mark.slow)
            for family in ("deepseek_v3", "qwen3_next", "gpt_oss", "gemma2", "olmoe")
        ),
    ],
)
@pytest.mark.long
def test_activations_are_within_a_fifth_of_the_measured_peak(tiny_model, family, settings):
    widths = {"hidden_size": 128, "intermediate_size": 320, "head_dim": 32, "num_hidden_layers": 4}
    widths |= {"head_dim": 8} if family == "deepseek_v3" else {}  # There it is the rotated part of a head.
    folder = tiny_model(family, **widths, **({} if family == "llama" else {"moe_intermediate_size": 64}))
    sizes = {"data.max_prompt_tokens": 4, "rollout": {"max_new_tokens": 255, "group_size": 4}}
    config = configure(
        folder, sizes | {"trainer.micro_batch_tokens": 1024, "trainer.head_chunk_tokens": 128} | settings
    )
    policy, rng, rollout = start_policy(config), np.random.default_rng(0), config.rollout
    prompt = rng.integers(999, size=config.data.max_prompt_tokens, dtype=np.int32)
    responses = rng.integers(999, size=(rollout.group_size, rollout.max_new_tokens), dtype=np.int32)
    samples = [Sample(0, prompt, response, number % 2) for number, response in enumerate(responses)]
    policy.train(mini_batches := policy.compute_advantages(samples)[0])  # Makes Adam's moments.
    measured = peak_tensor_bytes(lambda: policy.train(mini_batches))
    [rank] = planned(config, ranks=1)["bytes_by_pipeline_rank"]
    assert rank["activations"] + rank["output head"] == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "deepseek_v2", "deepseek_v3"])
def test_flops_are_those_that_torch_counts_in_transformers(tiny_model, family):
    """torch counts the masked half of attention too."""
    folder, tokens = tiny_model(family), 40
    options = {"attn_implementation": "eager"} | ({} if family == "qwen2" else {"experts_implementation": "eager"})
    with FlopCounterMode(display=False) as counter:
        transformers.AutoModelForCausalLM.from_pretrained(folder, **options)(
            torch.arange(tokens)[None], logits_to_keep=31
        )
    costs = Costs.of(open_model(folder).architecture)
    masked = costs.per_pair * tokens * (tokens - 1) / 2
    assert costs.forward([SequenceLengths(0, 10, 31)], True) + masked == pytest.approx(
        counter.get_total_flops(), rel=1e-3
    )
    twice = costs.forward([SequenceLengths(0, 10, 31)] * 2, False) - costs.forward(
        [SequenceLengths(0, 10, 31)] * 2, True
    )
    assert twice == costs.forward([SequenceLengths(0, 10, 1)], True, targets=0)


@pytest.mark.parametrize("share_prompts", [False, True])
@pytest.mark.parametrize(("family", "prompt"), [("qwen2", 5), ("gemma2", 3), ("gemma2", 9)])
def test_a_groups_flops_are_those_that_torch_counts_with_a_kv_cache(tiny_model, family, prompt, share_prompts):
    """Fed one token at a time, transformers computes no masked pair. Its cache drops what has left a window of 5."""
    folder, response = tiny_model(family), 4
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")

    def feed(cache, tokens, predict):
        for _ in range(tokens):
            hidden = model.model(torch.tensor([[7]]), past_key_values=cache).last_hidden_state
            if predict:
                model.lm_head(hidden)
        return hidden

    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        for member in range(3):
            if not (member and share_prompts):
                prefilled = transformers.DynamicCache(config=model.config)
                last = feed(prefilled, prompt, predict=False)
            model.lm_head(last)
            feed(copy.deepcopy(prefilled), response - 1, predict=True)
    flops = Costs.of(open_model(folder).architecture).forward([SequenceLengths(0, prompt, response)] * 3, share_prompts)
    assert flops == pytest.approx(counter.get_total_flops(), rel=2e-4)  # torch also counts RoPE's table.


def test_a_step_counts_the_flops_of_prompts_that_auto_declines_to_share(trained, tmp_path, monkeypatch):
    def flops(name, share_prompts):
        changes = {"trainer.steps": 1, "trainer.output_dir": str(tmp_path / name)}
        [row] = trained(changes | {"trainer.share_prompts": share_prompts})
        return row["train/flops"]

    monkeypatch.setattr("megatron_rl.runtime.run_spec.least_saving", lambda *_: 100.0)
    assert flops("declined", "auto") == flops("never", False) > flops("always", True)


def test_steps_log_their_speed_and_chosen_ones_leave_a_trace(trained, tmp_path):
    first, second = trained({"trainer.profile_steps": 2, "trainer.peak_teraflops": 0.5})
    assert first["perf/tokens_per_second"] == first["train/tokens"] / first["time/step"]
    assert first["perf/mfu"] == pytest.approx(first["train/flops"] / first["time/train"] / 0.5e12)
    assert 0.1 < first["perf/peak_memory_gib"] <= second["perf/peak_memory_gib"] < 100
    [trace] = (tmp_path / "run/profiles").iterdir()
    assert trace.name == "step_000002-rank0.json"
    assert {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]} >= {
        "rollout",
        "train",
        "aten::mm",
    }


@pytest.mark.long
def test_only_the_chosen_ranks_are_traced(tiny_model, settings, tmp_path):
    config = configure(tiny_model("llama"), settings | {"trainer": {"profile_steps": 1, "profile_ranks": [1]}})
    with forked_ranks(config, 2) as ranks:
        ranks[0].join(300)
    assert [path.name for path in (tmp_path / "run/profiles").glob("*rank*")] == ["step_000001-rank1.json"]


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA H200", "H200"),
        ("NVIDIA H20", "H20"),
    ],
)
def test_gpus_are_known_by_cudas_names(reported, name):
    assert find_device(reported).name == name
