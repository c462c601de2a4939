"""The FP8 weight stream among four ranks on two nodes, against transformers' quantiser."""

from collections import Counter
from functools import partial

import pytest
import torch
from safetensors.torch import load, save

from benchmarks.sync_links import forwarding, gathering
from tests.cluster.test_weight_sync import DESTINATIONS, LORA, on_four_ranks, update
from tests.support.fp8_models import FP8, assert_same_bits, blocky, quantized
from tests.support.harness import configure, snapshot, start_policy
from tests.support.references import stored_tensors
from tests.support.sync_runner import Recorder

pytestmark = pytest.mark.long

CASES = {
    "tp2-pp2-ep2-deepseek-v3": ("deepseek_v3", {}, {"parallel": {"tp": 2, "pp": 2, "ep": 2}}),
    "lora-ep4-qwen3-moe": ("qwen3_moe_all_routed", {}, {"parallel": {"ep": 4}} | LORA),
    "tp2-etp2-ep2-fused-experts": ("qwen3_5_moe", {"vision": True}, {"parallel": {"tp": 2, "etp": 2, "ep": 2}}),
}


class Fp8Recorder(Recorder):
    """torch cannot unpickle an FP8 tensor, so they return to the driver as safetensors' bytes."""

    def advance(self, number):
        tensors, sent = super().advance(number)
        return save(dict(tensors)), sent


def record_syncs(folders, workers):
    outcomes = {}
    for name, folder in folders.items():
        policy = start_policy(configure(folder, CASES[name][2] | FP8 | {"rollout.engine": "sglang"}), workers)
        if "lora" in name:
            update(policy)
        outcomes[name] = snapshot(policy), policy.actors.merge_error()
        weights = policy.weights()
        for way, destinations in DESTINATIONS.items():
            weights.open_senders(Fp8Recorder(), destinations)
            rounds = [weights.advance_senders(number) for number in range(weights.rounds())]
            planned = Counter()
            for buckets in workers._local.actor._exchange.plan.rounds:
                for sender, receiver, nbytes in (*gathering(buckets), *forwarding(buckets)):
                    planned[sender, receiver] += nbytes
            outcomes[name, way] = rounds, planned, policy.actors.merge_error()
    return outcomes


@pytest.fixture(scope="module")
def folders(tiny_model):
    return {name: blocky(tiny_model, family, **changes) for name, (family, changes, _) in CASES.items()}


@pytest.fixture(scope="module")
def recorded(folders, tmp_path_factory):
    return on_four_ranks(partial(record_syncs, folders), tmp_path_factory.mktemp("syncs"))


def bytes_sent(rounds):
    return sum((sent for each in rounds for _, sent in each), Counter())


@pytest.mark.parametrize("way", DESTINATIONS)
@pytest.mark.parametrize("name", CASES)
def test_ranks_get_the_fp8_tensors_bit_for_bit_and_send_what_is_planned(name, way, recorded, folders):
    weights, merge_error = recorded[name]
    if "lora" not in name:  # Qwen3.5's experts are sent fused, and transformers saves them one by one.
        stored = stored_tensors(folders[name])
        assert all(torch.equal(weights[key], stored[key]) for key in weights if "experts." not in key or key in stored)
    expected = quantized(weights)
    rounds, planned, merge_error_in_sync = recorded[name, way]
    assert bytes_sent(rounds) == planned
    assert merge_error_in_sync == pytest.approx(merge_error, abs=1e-4)
    messages = [load(tensors) for each in rounds for tensors, _ in each]
    assert {key for message in messages for key in message} == expected.keys()
    for message in messages:
        assert_same_bits(message, {key: expected[key] for key in message})
        # SGLang needs these in one request.
        partners = {key + "_scale_inv" for key in message} | {key.removesuffix("_scale_inv") for key in message}
        partners |= {key.replace("q_a_proj", "kv_a_proj_with_mqa") for key in message}
        assert partners & expected.keys() <= message.keys()


def test_an_expert_leaves_its_holder_in_fp8(recorded):
    weights, _ = recorded["lora-ep4-qwen3-moe"]
    rounds, _, _ = recorded["lora-ep4-qwen3-moe", "one rank"]
    one_expert = sum(tensor.nbytes for name, tensor in quantized(weights).items() if ".experts.0." in name)
    assert bytes_sent(rounds) == dict.fromkeys([(0, 1), (2, 1), (3, 1)], one_expert)
