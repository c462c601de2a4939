"""Taking turns in memory changes nothing but where tensors wait."""

import pytest
import torch

from megatron_rl.actor import host_adamw
from tests.support import tiny
from tests.support.harness import assert_same_weights, compute_advantages, configure, snapshot, start_policy
from tests.support.references import stored_tensors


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
            policy.train(compute_advantages(tiny.random_samples(seed), config.algorithm))
        outcomes.append(snapshot(policy))
    assert_same_weights(*outcomes, 2**-6 * torch.cuda.is_available())  # A GPU adds up gradients in no fixed order.


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_optimizer_in_host_memory_makes_the_same_updates(tiny_model, monkeypatch, dtype, sharded):
    """Megatron's own optimizer is the reference. The rank is offloaded between steps too, as beside an engine."""
    monkeypatch.setattr(host_adamw, "OFFLOAD_SLICE_VALUES", 1024)  # Most matrices then take several slices.
    optimizer = {"lr": 0.01, "eps": 0.01, "weight_decay": 0.3, "betas": [0.6, 0.8], "clip_grad": 0.1}
    settings, outcomes = {"model.dtype": dtype, "parallel.distributed_optimizer": sharded}, []
    for offload in (False, True):
        config = configure(tiny_model("ling_2"), settings | {"optimizer": optimizer | {"offload": offload}})
        policy = start_policy(config)
        actor = policy._workers.worker.actor
        for seed in range(4):
            policy.train(compute_advantages(tiny.random_samples(seed), config.algorithm))
            if seed == 1:
                actor._optimizer.reset_state()
            policy.offload(keep_weights=False)
        outcomes.append(snapshot(policy))
    assert_same_weights(*outcomes, 2**-6 * torch.cuda.is_available())
    masters = [master for group in actor._optimizer._megatron.param_groups for master in group["params"]]
    assert dtype == "float32" or not any(master.untyped_storage().nbytes() for master in masters)


def test_a_run_resumes_with_its_optimizer_moved_to_the_host_and_back(trained, tmp_path):
    unbroken = tmp_path / "unbroken"
    trained({"trainer.steps": 3, "trainer.output_dir": unbroken, "optimizer.lr": 0.01})
    for steps, offload in enumerate([False, True, False], 1):
        trained({"trainer.steps": steps, "optimizer": {"lr": 0.01, "offload": offload}})
    assert_same_weights(
        *(stored_tensors(run / "hf") for run in (tmp_path / "run", unbroken)), 2**-6 * torch.cuda.is_available()
    )
