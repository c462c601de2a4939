"""Every parallel layout, on real gloo ranks, against one rank. test_update.py ties one rank to plain autograd.

With SGD at rate 1, the change in the weights is the clipped gradient.
"""

import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support import tiny
from tests.support.harness import EVERY_LOSS, ROUTER_LOSSES, assert_same_weights, configure, start_policy
from tests.support.layout_runner import launcher, run_case, run_cases, samples_of, second_step_from, selected_names
from tests.support.peft_reference import peft_trainer, write_trained_adapter
from tests.support.reference_trainer import ReferenceTrainer
from tests.support.references import load_reference, response_distributions, stored_tensors

pytestmark = pytest.mark.long

C3PO = {"algorithm.name": "c3po", "algorithm.token_budget": 61}
# With a large epsilon and no momentum, Adam's step keeps the gradient's scale.
LINEAR_ADAM = {"optimizer.name": "adamw", "optimizer.eps": 1.0, "optimizer.betas": [0, 0]}
MOMENTUM = LINEAR_ADAM | {"optimizer.betas": [0.5, 0.7]}
RECOMPUTE = {"trainer.recompute": True}
BF16 = {"model.dtype": "bfloat16"}
OFFLOADED = {"optimizer.offload": True}
HALF_THE_EXPERTS_FROZEN = {"model.freeze": ["*.experts.[0-5].*"]}
R3 = {"router.replay": "rollout"}
SEVERAL = {"algorithm.updates_per_rollout": 4, "algorithm.epochs": 2, "optimizer.lr": 0.2}
R2_RSPO = SEVERAL | {"router": {"replay": "trainer", "shift_weighting": True, "bias_update_rate": 0.01}}
EPISODES = {"environment.name": "python"}  # The runner then gives its samples observations.
PPO = EPISODES | {"algorithm.name": "ppo", "critic.lr": 0.3}
# Its second step's advantages come from a critic that has been updated twice, and so in all its layers.
PPO_TWICE = PPO | {"algorithm.updates_per_rollout": 2, "optimizer.lr": 0.2}
BY_SEQUENCE = {"name": "gspo", "correction": "sequence_mask", "correction_low": 0.5, "correction_high": 2}
UNSHARED = {"trainer.share_prompts": False}
BRANCHING = {"branching": True}
LORA = {"model.lora.rank": 3, "model.lora.alpha": 6}
LORA_ROUTERS = LORA | {"model.lora.targets": ["attention", "mlp", "experts", "router"]}
LORA_LARGE = LORA | {"model.lora.alpha": 20}  # Where the gradient would otherwise be too small to be clipped.
LORA_EXPERTS = LORA_LARGE | {"model.lora.targets": ["experts"]}
LORA_VALUES = LORA | {"model.freeze": ["*[qk]_proj*"]}
# With no other term in the loss, tied groups get a forward pass or none.
SPARED = dict.fromkeys(["algorithm.kl_coef", "algorithm.entropy_coef", *ROUTER_LOSSES], 0)
TIES = {"groups": 4, "tied_groups": [0, 2]}
OVERLAPS = {"model.megatron": {"moe_shared_expert_overlap": True, "overlap_grad_reduce": True, "bucket_size": 500}}
BOTH_OVERLAPS = {"model.megatron": {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 500}}


@dataclass
class Case:
    ranks: int
    family: str
    parallel: dict
    settings: dict = field(default_factory=dict)
    layers: int | None = None
    """By default two, or four where a case has pipeline stages to fill or routes to tell apart."""
    samples: dict = field(default_factory=dict)
    plain_te: bool = False
    """Whether attention is our module for Transformer Engine, around a stand-in for the library's."""


CASES = {
    "dp2": Case(2, "qwen3_moe", {}),
    "dp2-c3po-unshared": Case(2, "ling_lite", {}, C3PO | UNSHARED),
    "dp2-distributed-optimizer": Case(2, "ling_2", {"distributed_optimizer": True}, LINEAR_ADAM),
    "dp2-overlap": Case(2, "qwen3_moe", {}, {"model.megatron": {"overlap_grad_reduce": True, "bucket_size": 20000}}),
    "dp2-bf16": Case(2, "ling_2", {}, LINEAR_ADAM | BF16),
    "tp2-llama": Case(2, "llama", {"tp": 2}),
    "tp2-qwen2": Case(2, "qwen2", {"tp": 2}),
    "tp2-qwen3": Case(2, "qwen3", {"tp": 2}, RECOMPUTE),
    "tp2-pp2-llama": Case(4, "llama", {"tp": 2, "pp": 2}, layers=2),
    "tp2-cp2-qwen2": Case(4, "qwen2", {"tp": 2, "cp": 2}),
    "tp2-ep2-qwen3-moe": Case(4, "qwen3_moe", {"tp": 2, "ep": 2}),
    "tp2-cp2-qwen3": Case(4, "qwen3", {"tp": 2, "cp": 2}, RECOMPUTE),
    "tp2-ling-lite": Case(2, "ling_lite", {"tp": 2}, C3PO),
    "tp2-ling-2": Case(2, "ling_2", {"tp": 2}),
    "tp2-etp2-granite": Case(2, "granite_moe", {"tp": 2, "etp": 2}),
    "tp2-distributed-optimizer": Case(2, "qwen3_moe", {"tp": 2, "distributed_optimizer": True}, LINEAR_ADAM),
    "etp2": Case(2, "qwen3_moe", {"etp": 2}),
    "pp2-tied-11-layers": Case(2, "granite_moe", {"pp": 2}, layers=11),
    "pp2-tied-adam": Case(2, "llama", {"pp": 2}, LINEAR_ADAM),
    "pp2-dense-first-stage": Case(2, "ling_2", {"pp": 2, "stage_layers": [1, 3]}),
    "pp2-recompute": Case(2, "ling_lite", {"pp": 2}, RECOMPUTE | C3PO),
    "pp2-interleaved-11-layers": Case(2, "ling_2", {"pp": 2, "vpp": 2}, layers=11),
    "pp2-interleaved-tied-recompute": Case(2, "granite_moe", {"pp": 2, "vpp": 2}, RECOMPUTE),
    "pp2-frozen-tied-embedding": Case(2, "granite_moe", {"pp": 2}, {"model.freeze": ["*embed*"]}),
    "pp2-frozen-stage": Case(2, "ling_lite", {"pp": 2}, {"model.freeze": ["*embed*", "*layers.[01].*"]}),
    "ep2": Case(2, "qwen3_moe", {"ep": 2}, layers=11),
    "ep2-granite-recompute": Case(2, "granite_moe", {"ep": 2}, RECOMPUTE),
    "ep2-distributed-optimizer": Case(2, "ling_lite", {"ep": 2}, LINEAR_ADAM | C3PO),
    "ep2-frozen-experts": Case(2, "ling_lite", {"ep": 2}, LINEAR_ADAM | {"model.freeze": ["*.experts.*"]}),
    "ep2-one-ranks-experts-frozen": Case(2, "ling_lite", {"ep": 2}, HALF_THE_EXPERTS_FROZEN),
    "ep2-shared-overlap": Case(2, "ling_lite", {"ep": 2}, {"model.megatron": {"moe_shared_expert_overlap": True}}),
    "cp2": Case(2, "ling_2", {"cp": 2}),
    "cp2-c3po-recompute": Case(2, "qwen3_moe", {"cp": 2}, C3PO | RECOMPUTE),
    "cp2-unshared": Case(2, "qwen3_next", {"cp": 2}, UNSHARED),
    "cp2-branches-sinks": Case(2, "gpt_oss", {"cp": 2}, samples=BRANCHING),
    "cp2-branches-latent": Case(2, "deepseek_v3", {"cp": 2}, samples=BRANCHING),
    "cp4-soft-caps": Case(4, "gemma2", {"cp": 4}),
    "cp2-te": Case(2, "qwen3_moe", {"cp": 2}, RECOMPUTE, plain_te=True),
    "cp2-te-branches": Case(2, "qwen3", {"cp": 2}, samples=BRANCHING, plain_te=True),
    "dp2-te": Case(2, "llama", {}, plain_te=True),
    "tp2-cp2-te-r3": Case(4, "ling_2", {"tp": 2, "cp": 2}, R3, plain_te=True),
    "tp2-r3": Case(2, "ling_2", {"tp": 2}, R3),
    "pp2-recompute-r3": Case(2, "ling_2", {"pp": 2}, R3 | RECOMPUTE),
    "pp2-interleaved-recompute-r3": Case(2, "ling_2", {"pp": 2, "vpp": 2}, R3 | RECOMPUTE),
    "ep2-r3": Case(2, "ling_lite", {"ep": 2}, R3),
    "cp2-r3": Case(2, "ling_2", {"cp": 2}, R3),
    "cp2-gspo-masks": Case(2, "qwen3", {"cp": 2}, SEVERAL | {"algorithm": BY_SEQUENCE | {"off_policy_mask": 0.1}}),
    "pp2-interleaved-r2-rspo": Case(2, "ling_2", {"pp": 2, "vpp": 2}, R2_RSPO | RECOMPUTE),
    "pp2-dense-stage-r2-rspo": Case(2, "ling_2", {"pp": 2, "stage_layers": [1, 3]}, R2_RSPO),
    "tp2-cp2-ep2-r2-rspo": Case(4, "ling_2", {"tp": 2, "cp": 2, "ep": 2}, R2_RSPO),
    "tp2-pp2-cp2-ep2-recompute-r3": Case(8, "ling_2", {"tp": 2, "pp": 2, "cp": 2, "ep": 2}, R3 | RECOMPUTE),
    "dp2-sharded-optimizer-resumed": Case(2, "ling_2", {}, MOMENTUM | {"router.bias_update_rate": 0.01}),
    "dp2-sharded-bf16-resumed": Case(2, "ling_2", {}, MOMENTUM | BF16),
    "dp2-sharded-offloaded-resumed": Case(2, "ling_2", {}, MOMENTUM | OFFLOADED),
    "dp2-sharded-offloaded-bf16-resumed": Case(2, "ling_2", {}, MOMENTUM | OFFLOADED | BF16),
    "ep2-offloaded-frozen-experts": Case(2, "ling_lite", {"ep": 2}, MOMENTUM | OFFLOADED | HALF_THE_EXPERTS_FROZEN),
    "pp2-tied-offloaded-ppo": Case(2, "granite_moe", {"pp": 2, "vpp": 2}, PPO | MOMENTUM | OFFLOADED),
    "pp2-tied-frozen-resumed": Case(
        2, "granite_moe", {"pp": 2, "vpp": 2}, MOMENTUM | {"model.freeze": ["*layers.0.*"]}
    ),
    "tp2-etp2-ep2-sharded-resumed": Case(4, "ling_lite", {"tp": 2, "etp": 2, "ep": 2}, MOMENTUM),
    "tp2-tied-ppo": Case(2, "llama", {"tp": 2}, PPO_TWICE),
    "pp2-interleaved-tied-ppo": Case(2, "granite_moe", {"pp": 2, "vpp": 2}, PPO_TWICE | RECOMPUTE),
    "ep2-sharded-ppo-resumed": Case(2, "ling_2", {"ep": 2}, PPO | MOMENTUM),
    "cp2-opmd": Case(2, "qwen3", {"cp": 2}, SEVERAL | EPISODES | {"algorithm.name": "opmd"}),
    "pp2-interleaved-ep2-ties": Case(
        4, "ling_2", {"pp": 2, "vpp": 2, "ep": 2}, SPARED | OVERLAPS | {"trainer.metrics_share": 0.7}, samples=TIES
    ),
    # The first and the third update have no backward pass, and one response for two ranks.
    "dp2-sharded-overlaps-ties": Case(
        2, "qwen3_moe", {}, SPARED | MOMENTUM | BOTH_OVERLAPS | {"algorithm.updates_per_rollout": 4}, samples=TIES
    ),
    "dp2-mpo": Case(2, "qwen3", {}, SEVERAL | {"algorithm.name": "mpo"}),
    "dp2-mpo-branches": Case(2, "qwen3", {}, SEVERAL | {"algorithm.name": "mpo"}, samples=BRANCHING),
    "cp2-pp2-gspo-branches": Case(
        4, "qwen3_5_moe", {"cp": 2, "pp": 2}, SEVERAL | {"algorithm": BY_SEQUENCE}, 2, BRANCHING
    ),
    "tp2-pp2-cp2-mpo": Case(8, "qwen3", {"tp": 2, "pp": 2, "cp": 2}, SEVERAL | {"algorithm.name": "mpo"}),
    "tp2-pp2-cp2-ep2-ppo": Case(8, "ling_2", {"tp": 2, "pp": 2, "cp": 2, "ep": 2}, PPO_TWICE),
    "tp4-above-kv-heads": Case(4, "qwen3_moe", {"tp": 4}),
    "pp4-11-layers": Case(4, "llama", {"pp": 4}, layers=11),
    "ep4-fewer-samples-than-ranks": Case(4, "ling_lite", {"ep": 4}, samples={"groups": 1, "group_size": 3}),
    "dp2-pp2-fewer-samples-than-packs": Case(4, "qwen3", {"pp": 2, "vpp": 2}, samples={"groups": 1, "group_size": 2}),
    "tp2-etp2-ep2": Case(4, "ling_2", {"tp": 2, "etp": 2, "ep": 2}),
    "tp2-cp2-ep2": Case(4, "granite_moe", {"tp": 2, "cp": 2, "ep": 2}, LINEAR_ADAM),
    "cp2-pp2-ep2": Case(4, "ling_2", {"cp": 2, "pp": 2, "ep": 2}, RECOMPUTE),
    "tp2-pp2-mistral": Case(4, "mistral", {"tp": 2, "pp": 2}),
    "tp2-cp2-ep2-mixtral": Case(4, "mixtral", {"tp": 2, "cp": 2, "ep": 2}),
    "tp2-pp2-ep2-qwen2-moe": Case(4, "qwen2_moe", {"tp": 2, "pp": 2, "ep": 2}, layers=2),
    "tp4-ep2-olmoe": Case(4, "olmoe", {"tp": 4, "ep": 2}),
    "tp2-cp2-ep2-deepseek-v2": Case(4, "deepseek_v2", {"tp": 2, "cp": 2, "ep": 2}),
    "tp2-pp2-ep2-deepseek-v3-resumed": Case(4, "deepseek_v3", {"tp": 2, "pp": 2, "ep": 2}, MOMENTUM, layers=3),
    "tp2-cp2-ep2-glm4-moe": Case(4, "glm4_moe", {"tp": 2, "cp": 2, "ep": 2}, C3PO),
    "tp2-cp2-ep2-glm4-moe-lite": Case(4, "glm4_moe_lite", {"tp": 2, "cp": 2, "ep": 2}, RECOMPUTE),
    "tp4-ep2-qwen3-next-resumed": Case(4, "qwen3_next", {"tp": 4, "ep": 2}, MOMENTUM),
    "tp2-pp2-qwen3-5": Case(4, "qwen3_5", {"tp": 2, "pp": 2}, RECOMPUTE, layers=2),
    "tp2-cp2-ep2-qwen3-5-moe": Case(4, "qwen3_5_moe", {"tp": 2, "cp": 2, "ep": 2}),
    "tp2-cp2-ep2-gpt-oss-resumed": Case(4, "gpt_oss", {"tp": 2, "cp": 2, "ep": 2}, MOMENTUM),
    "tp2-pp2-gpt-oss": Case(4, "gpt_oss", {"tp": 2, "pp": 2}, RECOMPUTE, layers=2),
    "tp2-cp2-gemma2": Case(4, "gemma2", {"tp": 2, "cp": 2}),
    "tp2-pp2-gemma3": Case(4, "gemma3", {"tp": 2, "pp": 2}, layers=2),
    "tp2-pp2-ep2": Case(8, "ling_2", {"tp": 2, "pp": 2, "ep": 2}, C3PO, layers=11),
    "tp2-pp2-ep2-etp2-adam": Case(8, "granite_moe", {"tp": 2, "pp": 2, "ep": 2, "etp": 2}, LINEAR_ADAM | RECOMPUTE),
    "lora-dp2-sharded-bf16-resumed": Case(2, "qwen3", {}, LORA | MOMENTUM | BF16),
    "lora-pp2-stage-without-adapter-resumed": Case(2, "ling_2", {"pp": 2}, LORA_EXPERTS | MOMENTUM, layers=2),
    "lora-pp2-interleaved-tied-ppo": Case(2, "granite_moe", {"pp": 2, "vpp": 2}, LORA | PPO_TWICE | RECOMPUTE),
    "lora-ep2-offloaded-ppo-resumed": Case(2, "ling_lite", {"ep": 2}, LORA_LARGE | PPO | MOMENTUM | OFFLOADED),
    "lora-tp2-etp2-r2": Case(2, "ling_lite", {"tp": 2, "etp": 2}, LORA | SEVERAL | {"router.replay": "trainer"}),
    "lora-tp2-pp2-llama": Case(4, "llama", {"tp": 2, "pp": 2}, LORA, layers=2),
    "lora-tp2-etp2-ep2-qwen3-moe-resumed": Case(4, "qwen3_moe", {"tp": 2, "etp": 2, "ep": 2}, LORA | MOMENTUM),
    "lora-tp2-cp2-ep2-qwen3-next": Case(4, "qwen3_next", {"tp": 2, "cp": 2, "ep": 2}, LORA_ROUTERS | RECOMPUTE),
    "lora-tp2-ep2-deepseek-v3-overlaps": Case(4, "deepseek_v3", {"tp": 2, "ep": 2}, LORA | LINEAR_ADAM | OVERLAPS),
    "lora-tp2-pp2-ep2-gpt-oss": Case(4, "gpt_oss", {"tp": 2, "pp": 2, "ep": 2}, LORA_LARGE, layers=2),
    "lora-tp4-above-kv-heads-sharded-resumed": Case(8, "qwen3", {"tp": 4}, LORA_VALUES | MOMENTUM),
}
AGAINST_PEFT = [
    *("lora-tp2-pp2-llama", "lora-tp2-etp2-ep2-qwen3-moe-resumed", "lora-tp2-cp2-ep2-qwen3-next"),
    *("lora-tp2-ep2-deepseek-v3-overlaps", "lora-tp2-pp2-ep2-gpt-oss"),
]


SLOW = {
    *("tp2-pp2-llama", "tp2-cp2-qwen3", "tp2-ep2-qwen3-moe", "tp2-pp2-mistral", "tp2-cp2-ep2-mixtral", "tp2-cp2-qwen2"),
    *("tp2-pp2-ep2-qwen2-moe", "tp2-cp2-ep2-deepseek-v2", "tp2-cp2-ep2-glm4-moe", "tp2-cp2-ep2-glm4-moe-lite"),
    *("tp4-ep2-qwen3-next-resumed", "tp2-pp2-qwen3-5", "tp2-pp2-gpt-oss", "tp2-pp2-gemma3"),
    # Other cases in CI have these features too.
    *(
        "tp2-qwen2",
        "tp2-ling-2",
        "tp2-r3",
        "cp2-r3",
        "pp2-recompute-r3",
        "pp2-recompute",
        "tp2-etp2-ep2",
        "cp2-pp2-ep2",
    ),
    *("cp2-branches-latent", "cp4-soft-caps", "tp2-cp2-te-r3"),
    *("dp2-sharded-bf16-resumed", "tp2-pp2-ep2", "tp2-pp2-cp2-mpo"),
    *("lora-tp2-pp2-ep2-gpt-oss", "lora-tp2-etp2-r2", "lora-pp2-interleaved-tied-ppo"),
    *("lora-tp4-above-kv-heads-sharded-resumed", "lora-dp2-sharded-bf16-resumed"),
}
"""The cases that CI leaves out. It keeps one for each kind of layer."""


def marked(names):
    return [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW else []) for name in names]


def describe(case, tiny_model, parallel):
    coded = R3.items() <= case.settings.items()
    layers = case.layers or (4 if coded or "pp" in case.parallel else 2)
    folder = tiny_model(case.family, num_hidden_layers=layers, **tiny.CODED_EXPERTS if coded else {})
    coded_layers = coded and layers - tiny.FAMILIES[case.family]["first_k_dense_replace"]
    routed = "num_experts_per_tok" in (folder / "config.json").read_text()
    settings = EVERY_LOSS | (ROUTER_LOSSES if routed else {}) | case.settings
    if parallel:
        settings |= {"trainer.micro_batch_tokens": 28, "parallel": case.parallel}
    else:
        neutral = ("trainer.recompute", "trainer.share_prompts", "model.megatron", "optimizer.offload")
        settings = {key: value for key, value in settings.items() if not key.startswith(neutral)}
    described = {"model": str(folder), "settings": settings, "samples": case.samples, "coded_layers": coded_layers}
    return described | {"plain_te": True} if parallel and case.plain_te else described


@pytest.fixture(scope="module")
def outcome_on_ranks(request, tiny_model, tmp_path_factory):
    def for_ranks(name, folder):
        case = describe(CASES[name], tiny_model, True)
        if name.endswith("-resumed"):
            run_case(describe(CASES[name], tiny_model, False) | {"save_to": folder / f"{name}-one"})
            case |= {"load_from": f"{folder}/{name}-one", "save_to": f"{folder}/{name}-many"}
        return case

    selected = selected_names(request) | {"dp2"}
    ranks = {name: case.ranks for name, case in CASES.items() if name in selected}
    return launcher(ranks, for_ranks, run_cases, tmp_path_factory)


def change_in(weights):
    return torch.cat([(weights[1][name].float() - start.float()).flatten() for name, start in weights[0].items()])


@pytest.mark.parametrize("name", marked(CASES))
def test_layout_matches_one_rank(name, outcome_on_ranks, tiny_model):
    one_rank = describe(CASES[name], tiny_model, False)
    actual, expected = outcome_on_ranks(name), run_case(one_rank)
    assert actual["shares_prompts"] == CASES[name].settings.get("trainer.share_prompts", True)
    for stage, planned in enumerate(actual["planned"]["bytes_by_pipeline_rank"]):
        weights, optimizer = zip(*(sizes for place, *sizes in actual["bytes"] if place == stage), strict=True)
        assert sum(weights) / len(weights) == planned["weights"]
        # Above the key-value heads, only some tensor ranks hold rows of the values, and so of their adapter's B.
        assert len(set(weights)) == (2 if name == "lora-tp4-above-kv-heads-sharded-resumed" else 1)
        assert sum(optimizer) / len(optimizer) == pytest.approx(planned.get("optimizer", 0), abs=1)
    if one_rank["settings"].get("model.dtype") == "bfloat16":
        assert_same_weights(actual["weights"][0], expected["weights"][0])
        ours, one = (change_in(outcome["weights"]) for outcome in (actual, expected))
        assert (ours - one).norm() < 0.1 * one.norm()
        assert actual["metrics"][0]["train/grad_norm"] == pytest.approx(expected["metrics"][0]["train/grad_norm"], 0.05)
        return
    assert_same_weights(actual["weights"][0], stored_tensors(Path(one_rank["model"])))
    torch.testing.assert_close(actual["logprobs"], expected["logprobs"], atol=1e-5, rtol=0)
    for step in range(2):
        assert expected["metrics"][step]["train/grad_norm"] > EVERY_LOSS["optimizer.clip_grad"]
        assert actual["metrics"][step] == pytest.approx(expected["metrics"][step], rel=1e-5, abs=1e-6)
        assert_same_weights(actual["weights"][step + 1], expected["weights"][step + 1], 2e-6)


def mixed_case_of(family):
    """The family's last case with two kinds of parallelism, and with no setting that the reference trainer lacks."""
    known = (C3PO | MOMENTUM | RECOMPUTE).keys()
    own = {name: case for name, case in CASES.items() if case.family == family}
    mixed = [name for name, case in own.items() if len(case.parallel.keys() & {"tp", "pp", "cp", "ep"}) > 1]
    return [name for name in mixed if CASES[name].settings.keys() <= known][-1]


MIXED = [mixed_case_of(family) for family in dict.fromkeys(case.family for case in CASES.values())]
SHARED_OVER_CONTEXT_RANKS = ["cp2-te", "cp2-te-branches", "cp2-branches-sinks", "cp2-branches-latent", "cp4-soft-caps"]


@pytest.mark.parametrize("name", marked([*MIXED, *SHARED_OVER_CONTEXT_RANKS]))
def test_each_family_matches_plain_autograd_on_a_mixed_layout(name, outcome_on_ranks, tiny_model, tmp_path):
    case = describe(CASES[name], tiny_model, False)
    reference = ReferenceTrainer(Path(case["model"]), configure(case["model"], case["settings"]))
    for seed in range(2):
        reference.step(samples_of(case, seed))
    shutil.copy(Path(case["model"], "config.json"), tmp_path)
    save_file(outcome_on_ranks(name)["weights"][2], tmp_path / "model.safetensors")
    assert_same_weights(load_reference(tmp_path).weights, reference.model.weights, 2e-6)


@pytest.mark.parametrize("name", ["cp2-te"])
def test_transformer_engine_keeps_its_ring_for_the_packs_that_share_nothing(name, outcome_on_ranks):
    assert {"causal in a ring", "padding_causal_bottom_right"} <= outcome_on_ranks(name)["kernels"]


@pytest.mark.parametrize("name", marked(AGAINST_PEFT))
def test_lora_matches_plain_autograd_with_peft_on_a_mixed_layout(name, outcome_on_ranks, tiny_model, tmp_path):
    case = describe(CASES[name], tiny_model, False)
    config = configure(case["model"], case["settings"])
    untrained = start_policy(config)
    reference = peft_trainer(Path(case["model"]), write_trained_adapter(untrained, tmp_path / "start"), config)
    for seed in range(2):
        reference.step(samples_of(case, seed))
    adapter = write_trained_adapter(untrained, tmp_path / "trained", outcome_on_ranks(name)["adapters"][-1])
    assert_same_weights(stored_tensors(adapter), reference.model.weights, 2e-6)


@pytest.mark.parametrize("name", [name for name in CASES if name.endswith("-r3")])
def test_each_route_reaches_its_token_in_its_layer(name, outcome_on_ranks, tiny_model):
    """A router's rows are recognised by their logits in a plain forward pass, and not by the trainer's own records."""
    case = describe(CASES[name], tiny_model, False)
    reference, samples, dense_layers = (
        load_reference(Path(case["model"])),
        samples_of(case, 0),
        4 - case["coded_layers"],
    )
    expected = {}
    for number, sample in enumerate(samples):
        routes, prompt = sample.routes.copy(), len(sample.prompt_ids)
        routes[:prompt, :, 0] = number // 4 * 4  # A prompt has the routes of its group's first sample.
        *_, routing = response_distributions(reference, sample.prompt_ids, sample.response_ids, routes=routes)
        for slot, layer in enumerate(routing):
            for position, logits in enumerate(layer.logits.detach()):
                expected[int(routes[position, slot, 0]), 12 + position, 40 + slot] = logits
    codes, known, arrivals = list(expected), torch.stack(list(expected.values())), Counter()
    for layer, logits, used in outcome_on_ranks(name)["router_calls"]:
        for distances, row in zip(torch.cdist(logits, known, p=torch.inf), used, strict=True):
            if matches := [codes[index] for index in (distances < 1e-3).nonzero()]:  # Padding matches nothing.
                code = tuple(row.nonzero().flatten().tolist())
                assert code in matches
                assert code[2] - 40 == layer - dense_layers
                arrivals[code] += 1
    assert min(arrivals[code] for code in codes) == 1 + ("recompute" in name)


@pytest.mark.parametrize("name", marked(name for name in CASES if name.endswith("-resumed")))
def test_checkpoints_pass_between_a_layout_and_one_rank(name, outcome_on_ranks, tiny_model):
    one_rank, on_ranks = describe(CASES[name], tiny_model, False), outcome_on_ranks(name)
    directions = [
        (on_ranks["resumed"], run_case(one_rank)),
        (second_step_from(on_ranks["saved_to"], one_rank), on_ranks),
    ]
    for (loaded, stepped), unbroken in directions:
        first, second = unbroken.get("adapters") or unbroken["weights"][1:]
        assert_same_weights(loaded, first)
        if "bf16" in name:
            ours, theirs = change_in([loaded, stepped]), change_in([first, second])
            assert (ours - theirs).norm() < 0.1 * theirs.norm()
        else:
            assert_same_weights(stepped, second, 2e-6)


@pytest.mark.parametrize("name", ["dp2-sharded-optimizer-resumed", "ep2-sharded-ppo-resumed"])
def test_replicas_read_a_checkpoints_model_once_between_them(name, outcome_on_ranks):
    outcome = outcome_on_ranks(name)
    assert outcome["values_read"] == sum(tensor.numel() for tensor in outcome["weights"][0].values())


@pytest.mark.parametrize("name", ["tp2-llama", "pp2-tied-adam", "ep2", "cp2", "dp2-mpo"])
def test_earlier_layouts_leave_no_threads_behind(name, outcome_on_ranks):
    """Every layout on two ranks has about as many groups as the first."""
    assert outcome_on_ranks(name)["threads"] < 1.5 * outcome_on_ranks("dp2")["threads"]
