"""The ways in which ranks communicate on GPUs, on real gloo ranks, against one rank that does not communicate.

Gradients are reduced during the backward pass, parameters are gathered during the next forward pass, and routed rows go
straight to their experts. With a large epsilon, Adam's step keeps the gradient's scale.
"""

from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch

from megatron_rl.workers.group import InProcess
from megatron_rl.workers.torchrun import TorchrunGroup, placement_from_torchrun, serve
from megatron_rl.workers.worker import Worker
from tests.support.harness import EVERY_LOSS, ROUTER_LOSSES, assert_same_weights, configure, snapshot, start_policy
from tests.support.layout_runner import launcher, samples_of, save, second_step_from, selected_names

pytestmark = pytest.mark.long

ADAM = {"optimizer.name": "adamw", "optimizer.eps": 1.0, "optimizer.betas": [0.5, 0.7], "optimizer.lr": 0.3}
UPDATES = {"algorithm.updates_per_rollout": 3}
OVERLAPS = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 3000}
RECOMPUTE = {"trainer.recompute": True}
# With no other term in the loss, tied groups get a forward pass or none.
SPARED = dict.fromkeys(["algorithm.kl_coef", "algorithm.entropy_coef", *ROUTER_LOSSES], 0)
FOUR_GROUPS = {"groups": 4}
SOME_TIES = FOUR_GROUPS | {"tied_groups": [0, 2]}
ALL_TIES = FOUR_GROUPS | {"tied_groups": range(4)}
ONE_SAMPLE_AN_UPDATE = {"groups": 1, "group_size": 3}


@dataclass
class Case:
    ranks: int
    family: str
    parallel: dict
    settings: dict = field(default_factory=dict)
    steps: tuple = (FOUR_GROUPS, FOUR_GROUPS)
    """The samples of each step."""


TIED_STEPS = (ALL_TIES, FOUR_GROUPS, ALL_TIES, SOME_TIES)
CASES = {
    "dp2-ties": Case(2, "ling_2", {}, SPARED | {"trainer.metrics_share": 0.7}, TIED_STEPS),
    "ep2-offloaded-idle-rank": Case(
        2, "ling_lite", {"ep": 2}, {"optimizer.offload": True}, 2 * (ONE_SAMPLE_AN_UPDATE,)
    ),
    "dp2-tied-ppo": Case(2, "llama", {}, {"algorithm.name": "ppo", "critic.lr": 0.3}),
    "dp2-late": Case(2, "ling_2", {}),
    "dp2-ep2-recompute": Case(4, "qwen3_moe", {"ep": 2}, RECOMPUTE),
    "dp2-pp2-interleaved-ties": Case(4, "granite_moe", {"pp": 2, "vpp": 2}, SPARED | RECOMPUTE, TIED_STEPS),
    "ep4-idle-ranks": Case(4, "qwen3_next", {"ep": 4}, steps=2 * (ONE_SAMPLE_AN_UPDATE,)),
    "dp2-tp2-ep2-idle-rank": Case(4, "gpt_oss", {"tp": 2, "ep": 2}, steps=2 * (ONE_SAMPLE_AN_UPDATE,)),
    "cp2-pp2-ep2": Case(4, "deepseek_v3", {"cp": 2, "pp": 2, "ep": 2}),
    "dp2-frozen-experts": Case(2, "ling_lite", {}, {"model.freeze": ["*.experts.[0-5].*", "*embed*"]}),
    "dp2-lora": Case(2, "qwen3_moe", {}, {"model.lora.rank": 3, "model.lora.alpha": 6}),
    "dp2-prime": Case(2, "gemma2", {}, {"algorithm.name": "prime", "algorithm.process_reward.lr": 0.3}),
}
IN_CI = ("dp2-ties", "ep2-offloaded-idle-rank", "dp2-late")
NAMES = [pytest.param(name, marks=[] if name in IN_CI else [pytest.mark.slow]) for name in CASES]


def describe(case, tiny_model, on_ranks):
    folder = tiny_model(case.family, num_hidden_layers=4 if "pp" in case.parallel else 2)
    routed = "num_experts_per_tok" in (folder / "config.json").read_text()
    settings = EVERY_LOSS | (ROUTER_LOSSES if routed else {}) | ADAM | UPDATES | case.settings
    if on_ranks:
        settings |= {"trainer.micro_batch_tokens": 28, "parallel": case.parallel, "model.megatron": OVERLAPS}
    return {"model": str(folder), "settings": settings, "steps": case.steps}


def train(case, workers):
    """Each step's metrics and weights. After each step the ranks offload, as they do beside an engine."""
    policy = start_policy(configure(case["model"], case["settings"]), workers)
    metrics, weights = [], []
    for seed, sizes in enumerate(case["steps"]):
        samples = samples_of(case | {"samples": sizes, "coded_layers": 0}, seed)
        metrics.append(policy.train(policy.compute_advantages(samples)[0]).metrics)
        policy.offload(keep_weights=False)
        weights.append(snapshot(policy))
    return {"metrics": metrics, "weights": weights}


def late_gathers():
    """Values arrive only when they are waited for. gloo is so quick that it would hide a missing wait."""
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as Bucket

    def start(bucket, force_sync=False, gather=Bucket.start_param_sync):
        if force_sync:
            gather(bucket, force_sync=True)

    return mock.patch.object(Bucket, "start_param_sync", start)


def _job(cases, folder, rank):
    from megatron_rl.actor.compat import import_megatron

    import_megatron(torch.device("cpu"))
    from megatron_rl.actor import model

    worker = Worker(configure("unused", {"parallel.timeout_seconds": 240}), placement_from_torchrun())
    patches = ExitStack()

    def delay_gathers(is_late):
        patches.close()
        if is_late:
            patches.enter_context(late_gathers())

    worker.delay_gathers = delay_gathers
    worker.gathers = lambda: len(worker.actor._optimizer._gathers)
    # CPUs, and tiny models, would keep Megatron's dispatcher.
    with mock.patch.object(model, "dispatches_directly", lambda *_: True):
        if rank > 0:
            serve(worker)
            return
        with closing(TorchrunGroup(worker)) as workers:
            for name, case in cases.items():
                workers.on_ranks("delay_gathers", name.endswith("-late"))
                outcome = train(case, workers) | {"gathers": workers.on_ranks("gathers"), "saved": str(folder / name)}
                save(workers, folder / name)
                torch.save(outcome, folder / f"{name}.pt")


@pytest.fixture(scope="module")
def outcome_on_ranks(request, tiny_model, tmp_path_factory):
    def for_ranks(name, folder):
        return describe(CASES[name], tiny_model, on_ranks=True)

    selected = selected_names(request)
    ranks = {name: case.ranks for name, case in CASES.items() if name in selected}
    return launcher(ranks, for_ranks, _job, tmp_path_factory)


@pytest.mark.parametrize("name", NAMES)
def test_overlapped_ranks_train_as_one_rank_does(name, outcome_on_ranks, tiny_model):
    case = describe(CASES[name], tiny_model, on_ranks=False)
    actual = outcome_on_ranks(name)
    expected = train(case, InProcess(Worker(configure(case["model"], case["settings"]))))
    assert all(actual["gathers"])
    for step in range(len(case["steps"])):
        assert actual["metrics"][step] == pytest.approx(expected["metrics"][step], rel=1e-5, abs=1e-6)
        assert_same_weights(actual["weights"][step], expected["weights"][step], 2e-6)


@pytest.mark.parametrize("name", ["dp2-ties", "ep2-offloaded-idle-rank"])
def test_a_checkpoint_of_bucketed_shards_has_the_last_update(name, outcome_on_ranks, tiny_model):
    case = describe(CASES[name], tiny_model, on_ranks=False) | {"samples": FOUR_GROUPS, "coded_layers": 0}
    outcome = outcome_on_ranks(name)
    loaded, _ = second_step_from(outcome["saved"], case)
    assert_same_weights(loaded, outcome["weights"][-1])
