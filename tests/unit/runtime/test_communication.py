"""The defaults for overlapping communication, the dispatcher and the head's chunks, and the settings that win."""

import pytest

from megatron_rl.runtime.communication import data_parallel_options, dispatches_directly
from megatron_rl.runtime.hardware import Hardware
from megatron_rl.runtime.head_chunks import head_chunk_tokens
from megatron_rl.runtime.run_spec import resolve_run_spec
from megatron_rl.tools.plan.shapes import published_shape
from tests.support.harness import configure

LING = "inclusionAI/Ling-lite-1.5"
LARGE_PACKS = {"trainer.micro_batch_tokens": 32768, "model.dtype": "bfloat16", "parallel.ep": 8}


def resolved(settings, on_gpu, ranks=16):
    config = configure(LING, {"optimizer.name": "adamw"} | settings)
    return resolve_run_spec(config, published_shape(LING), Hardware.assumed(on_gpu), ranks)


@pytest.mark.parametrize(
    ("on_gpu", "replicas", "settings", "reduction", "gather"),
    [
        (True, 16, {}, True, True),
        (True, 1, {}, False, False),
        (False, 16, {}, False, False),
        (True, 16, {"model.lora.rank": 8}, False, False),
        (True, 16, {"parallel.distributed_optimizer": False}, True, False),
        (True, 16, {"model.megatron.overlap_grad_reduce": False}, False, False),
        (True, 16, {"model.megatron.overlap_param_gather": False}, True, False),
        (False, 16, {"model.megatron": {"overlap_grad_reduce": True, "overlap_param_gather": True}}, True, True),
    ],
)
def test_gpus_overlap_their_communication_unless_the_config_says_otherwise(
    on_gpu, replicas, settings, reduction, gather
):
    options = data_parallel_options(resolved(settings, on_gpu, replicas), replicas)
    assert options == {"overlap_grad_reduce": reduction, "overlap_param_gather": gather}


@pytest.mark.parametrize(
    ("on_gpu", "settings", "expected"),
    [
        (True, LARGE_PACKS, True),
        (False, {}, True),
        (False, LARGE_PACKS, False),
        (True, LARGE_PACKS | {"trainer.micro_batch_tokens": 8192}, False),
        (True, LARGE_PACKS | {"parallel.tp": 2, "parallel.etp": 2, "trainer.micro_batch_tokens": 65536}, False),
        (True, LARGE_PACKS | {"model.megatron.moe_shared_expert_overlap": True}, False),
    ],
)
def test_rows_go_straight_to_their_experts_on_one_rank_or_in_large_messages(on_gpu, settings, expected):
    run_spec = resolved(settings, on_gpu)
    assert dispatches_directly(run_spec, run_spec.config.parallel) == expected


@pytest.mark.parametrize(
    ("on_gpu", "settings", "tokens"), [(True, {}, 4096), (False, {}, 530), (True, {"trainer.head_chunk_tokens": 9}, 9)]
)
def test_only_a_fused_head_takes_large_chunks_by_default(on_gpu, settings, tokens):
    """A CPU takes 256 MiB of fp32 logits, which is 530 rows of this model's 126,464."""
    assert head_chunk_tokens(resolved(settings, on_gpu)) == tokens
