"""The methods with a loss or a model of their own, against plain autograd: on one rank, and on mixed layouts.

All the layouts share one launch of four ranks. To add a method, add its cases, each with its reference.
"""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

from megatron_rl.policy.policy import Policy
from tests.support import layout_runner
from tests.support.harness import configure
from tests.support.layout_runner import launcher, run_case, run_cases, samples_of, selected_names
from tests.support.method_references import (
    ReferenceDistill,
    ReferenceDpo,
    ReferenceGrpo,
    ReferencePrime,
    assert_same_model,
)
from tests.support.sampling_masks import with_random_sets

pytestmark = pytest.mark.long

RANKS = 4
SGD = {"optimizer": {"name": "sgd", "lr": 0.3, "clip_grad": 0.5}}
EPISODES = {"environment.name": "python"}  # The runner then gives its samples observations.
DPO = {"algorithm": {"name": "dpo", "beta": 0.3}}
PRIME = {"algorithm": {"name": "prime", "process_reward": {"lr": 0.3, "beta": 0.2}}, "rollout.temperature": 0.7}
DISTILL = {"algorithm.name": "distill", "rollout.temperature": 0.7, "trainer.head_chunk_tokens": 5}
SLOW = (pytest.mark.slow,)
ONE_PAIR = {"groups": 1, "group_size": 2}


@dataclass
class Case:
    reference: type
    family: str
    parallel: dict
    settings: dict
    samples: dict = field(default_factory=lambda: {"groups": 2})
    teachers: dict = field(default_factory=dict)
    """Each teacher's family and the changes to its config, by the data_source that it matches."""
    layers: int = 2
    marks: tuple = ()
    has_sampling_masks: bool = False


CASES = {
    "dpo-dense-dp2-pp2": Case(ReferenceDpo, "qwen3", {"pp": 2}, DPO),
    "dpo-moe-tp2-cp2-ep2": Case(
        ReferenceDpo, "qwen3_moe", {"tp": 2, "cp": 2, "ep": 2}, DPO | EPISODES | {"algorithm.sft_coef": 0.2}
    ),
    "prime-dense-dp2-pp2-branches-budget-masks": Case(
        ReferencePrime,
        "qwen3",
        {"pp": 2},
        PRIME | {"algorithm.token_budget": 50},
        {"branching": True},
        has_sampling_masks=True,
    ),
    "prime-moe-tp2-cp2-ep2-two-updates": Case(
        ReferencePrime,
        "qwen3_moe",
        {"tp": 2, "cp": 2, "ep": 2},
        PRIME
        | EPISODES
        | {"algorithm.updates_per_rollout": 2}
        | {"algorithm.process_reward.update": "after", "algorithm.process_reward.coef": 2},
    ),
    # The dense policy has a soft cap, and its teacher a normalised head, experts, and a vocabulary padded further.
    "distill-dense-from-moe-tp2-pp2-ep2": Case(
        ReferenceDistill,
        "gemma2",
        {"tp": 2, "pp": 2, "ep": 2},
        DISTILL | {"algorithm.token_budget": 50},
        {"branching": True},
        teachers={"*": ("ling_lite", {"vocab_size": 1100, "hidden_size": 32})},
    ),
    "distill-moe-from-two-tp2-cp2-ep2": Case(
        ReferenceDistill,
        "qwen3_moe",
        {"tp": 2, "cp": 2, "ep": 2},
        DISTILL | EPISODES,
        teachers={"1": ("gemma2", {}), "*": ("granite_moe", {})},
    ),
    "grpo-and-distill-moe-dp2-pp2-ep2": Case(
        ReferenceDistill,
        "qwen3_moe",
        {"pp": 2, "ep": 2},
        {"algorithm.distill_coef": 0.4, "trainer.recompute": True},
        teachers={"0": ("deepseek_v3", {}), "*": ("qwen3", {"vocab_size": 910})},
    ),
    "grpo-moe-tp2-cp2-ep2-masks": Case(
        ReferenceGrpo,
        "qwen3_moe",
        {"tp": 2, "cp": 2, "ep": 2},
        EPISODES | {"algorithm": {"kl_coef": 0.3, "entropy_coef": 0.2}, "trainer.head_chunk_tokens": 3},
        {"groups": 1},
        has_sampling_masks=True,
    ),
    # The teacher's KL covers the whole vocabulary, in the head that truncates the policy's soft-capped logits.
    "grpo-and-distill-dense-tp2-pp2-masks": Case(
        ReferenceDistill,
        "gemma2",
        {"tp": 2, "pp": 2},
        {"algorithm.distill_coef": 0.4, "trainer.head_chunk_tokens": 5},
        {"groups": 1},
        teachers={"*": ("qwen3", {})},
        has_sampling_masks=True,
    ),
    # In these, some replicas or packs have nothing to train on.
    "distill-dense-from-moe-dp2-tp2": Case(
        ReferenceDistill, "qwen3", {"tp": 2}, DISTILL, {"groups": 1, "group_size": 1}, teachers={"*": ("qwen3_moe", {})}
    ),
    "distill-dense-from-moe-cp2-tp2-etp2": Case(
        ReferenceDistill, "qwen3", {"tp": 2, "cp": 2, "etp": 2}, DISTILL, ONE_PAIR, {"*": ("qwen3_moe", {})}, marks=SLOW
    ),
    "distill-moe-from-two-pp2-vpp2-ep2": Case(
        ReferenceDistill,
        "qwen3_moe",
        {"pp": 2, "vpp": 2, "ep": 2},
        DISTILL,
        {"groups": 2, "group_size": 1},
        teachers={"0": ("qwen3_moe", {"num_hidden_layers": 5}), "*": ("qwen3", {"num_hidden_layers": 4})},
        layers=4,
        marks=SLOW,
    ),
    "dpo-moe-pp2-vpp2-cp2": Case(
        ReferenceDpo, "qwen3_moe", {"pp": 2, "vpp": 2, "cp": 2}, DPO, ONE_PAIR, layers=4, marks=SLOW
    ),
    "prime-moe-dp2-pp2-vpp2-etp2": Case(
        ReferencePrime, "qwen3_moe", {"pp": 2, "vpp": 2, "etp": 2}, PRIME, ONE_PAIR, layers=4, marks=SLOW
    ),
}
NAMES = [pytest.param(name, marks=case.marks) for name, case in CASES.items()]


def describe(name, tiny_model, on_ranks):
    case = CASES[name]
    settings = SGD | case.settings
    if on_ranks:  # Packs this small are shorter than some pairs and some episodes.
        settings |= {"trainer.micro_batch_tokens": 16, "parallel": case.parallel}
    if case.teachers:
        paths = {match: tiny_model(family, **changes) for match, (family, changes) in case.teachers.items()}
        settings["teacher"] = [{"path": str(path), "match": match} for match, path in paths.items()]
    folder = tiny_model(case.family, num_hidden_layers=case.layers)
    data = {"samples": case.samples, "coded_layers": 0, "has_sampling_masks": case.has_sampling_masks}
    return {"model": str(folder), "settings": settings, **data}


def samples_with_any_masks(case, seed):
    samples = samples_of(case, seed)
    return with_random_sets(samples, seed) if case["has_sampling_masks"] else samples


def run_with_all_metrics(case, workers=None):
    """`run_case`, which also keeps the metrics that come with the advantages."""
    prepared = []
    compute = Policy.compute_advantages

    def keep(policy, samples):
        prepared.append(compute(policy, samples))
        return prepared[-1]

    with (
        mock.patch.object(Policy, "compute_advantages", keep),
        mock.patch.object(layout_runner, "samples_of", samples_with_any_masks),
    ):
        outcome = run_case(case, workers)
    return outcome | {"metrics": [batch.metrics | own for batch, own in zip(prepared, outcome["metrics"], strict=True)]}


def run_on_rank(cases, folder, rank):
    with mock.patch.object(layout_runner, "run_case", run_with_all_metrics):
        run_cases(cases, folder, rank)


@pytest.fixture(scope="module")
def outcome_on_ranks(request, tiny_model, tmp_path_factory):
    def for_ranks(name, folder):
        return describe(name, tiny_model, on_ranks=True)

    selected = selected_names(request)
    ranks = {name: RANKS for name in CASES if name in selected}
    return launcher(ranks, for_ranks, run_on_rank, tmp_path_factory)


@pytest.fixture(scope="module")
def check(tiny_model, tmp_path_factory):
    """Compares two steps' metrics, and the weights after them, with the reference's."""

    @cache
    def expected(name):
        case = describe(name, tiny_model, on_ranks=False)
        folder = Path(case["model"])
        reference = CASES[name].reference(folder, configure(folder, case["settings"]))
        return folder, reference, [reference.step(samples_with_any_masks(case, seed)) for seed in range(2)]

    def compare(name, outcome):
        folder, reference, metrics = expected(name)
        for actual, wanted in zip(outcome["metrics"], metrics, strict=True):
            assert {key: actual[key] for key in wanted} == pytest.approx(wanted, rel=2e-5, abs=5e-6)
        assert_same_model(outcome["weights"][2], reference, folder, tmp_path_factory.mktemp("trained"))

    return compare


@pytest.mark.parametrize("name", NAMES)
def test_one_rank_matches_plain_autograd(name, tiny_model, check):
    check(name, run_with_all_metrics(describe(name, tiny_model, on_ranks=False)))


@pytest.mark.parametrize("name", NAMES)
def test_a_mixed_layout_matches_plain_autograd(name, outcome_on_ranks, check):
    check(name, outcome_on_ranks(name))
