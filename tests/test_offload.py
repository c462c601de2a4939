"""Taking turns in memory changes nothing but where tensors wait."""

import pytest
import torch

from megatron_rl.algorithms.weighting import weigh
from tests import tiny
from tests.harness import assert_same_weights, configure, snapshot, start_policy


def held_bytes(actor):
    tensors = [*actor._optimizer.gradients(), *actor._optimizer.state()]
    tensors += [parameter for stage in [*actor._stages, *actor._reference] for parameter in stage.parameters()]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_offloading_frees_everything_and_changes_no_update(tiny_model, dtype, sharded):
    settings = {"model.dtype": dtype, "parallel.distributed_optimizer": sharded, "algorithm.kl_coef": 0.1}
    config, outcomes = configure(tiny_model("ling_2"), settings | {"optimizer": {"lr": 0.01, "eps": 0.01}}), []
    for offload in (False, True):
        policy = start_policy(config)
        for seed in range(3):
            if offload:
                policy.offload(keep_weights=True)
                weights = snapshot(policy)
                assert held_bytes(policy._workers.worker.actor) <= 1.1 * sum(each.nbytes for each in weights.values())
                policy.offload(keep_weights=False)
                assert held_bytes(policy._workers.worker.actor) == 0
            policy.train(weigh(tiny.random_samples(seed), config.algorithm))
        outcomes.append(snapshot(policy))
    assert_same_weights(*outcomes, 2**-6 * torch.cuda.is_available())  # A GPU adds up gradients in no fixed order.
