"""Our module for Transformer Engine's attention on one rank, against each sequence computed alone in fp64."""

from itertools import chain

import numpy as np
import torch

from megatron_rl.batching.examples import Example
from megatron_rl.batching.planning import PackingRules
from moe.grouped_query import GroupedQuery
from moe.rope import Rope, Rotation
from rollout.types import Sample
from tests.support.harness import make_packs
from tests.support.trees import branching_samples

ROPE = Rope(dims=64, rope_theta=10000, original_max_position_embeddings=4096)
ATTENTION = GroupedQuery(heads=4, kv_heads=2, head_dim=64, rope=ROPE, scale=0.2)


def group(number, prompt, responses):
    return [Sample(number, np.arange(prompt, dtype=np.int32), np.ones(each, np.int32), 0.0) for each in responses]


PACKS = {
    "whole sequences": lambda: [*group(0, 9, [70]), *group(1, 30, [5])],
    "shared prompts": lambda: [*group(0, 21, [90, 2, 40]), *group(1, 5, [17])],
    "in parts": lambda: group(0, 100, [3, 9, 4, 12, 7]),
    "branches": branching_samples,
}


def build_module(dtype):
    from megatron.core import parallel_state
    from megatron.core.extensions.transformer_engine import TEDotProductAttention
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnMaskType

    from megatron_rl.actor.grouped_query import config_fields
    from megatron_rl.actor.te_attention import TransformerEngineAttention

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel()
    fields = {"num_layers": 1, "hidden_size": 256, "attention_dropout": 0.0, "params_dtype": dtype}
    return TransformerEngineAttention(
        TEDotProductAttention,
        ATTENTION,
        ProcessGroupCollection.use_mpu_process_groups(["tp", "cp"]),
        config=TransformerConfig(**fields, **config_fields(ATTENTION)),
        layer_number=1,
        attn_mask_type=AttnMaskType.causal,
        attention_type="self",
        softmax_scale=ATTENTION.scale,
    )


def plain_attention(pack, queries, keys, values):
    outputs = []
    for own, context in pack.segments:
        rows = [*chain(*context), *own]
        rotate = Rotation(ROPE, torch.arange(len(rows)), torch.float64)
        k, v = (each.repeat_interleave(2, 1) for each in (rotate(keys[rows]), values[rows]))
        weights = (ATTENTION.scale * torch.einsum("ihd,jhd->hij", rotate(queries[rows]), k)).exp().tril()
        outputs.append(torch.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdim=True), v)[-len(own) :])
    return torch.cat(outputs).flatten(1)


def attention_errors(name, device, dtype):
    """The relative errors of the output and of the three gradients, the number of parts, and the kernels that ran."""
    from megatron_rl.actor.kernel_names import take_kernel_names
    from megatron_rl.actor.micro_batch import MicroBatch, PackState

    module = build_module(dtype)
    [[pack]] = make_packs([Example(each, each.size) for each in PACKS[name]()], PackingRules(token_cap=10**4))
    batch = MicroBatch(PackState(pack), None, device, dtype)
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(len(pack.tokens), heads, 64, generator=generator).to(dtype) for heads in (4, 2, 2, 4)]
    take_kernel_names()

    def results(attend, *place):
        *inputs, upstream = (each.to(*place, copy=True).requires_grad_() for each in drawn)
        output = attend(*inputs)
        return [output, *torch.autograd.grad(output, inputs, upstream.flatten(1))]

    actual = results(lambda *inputs: module(*inputs, None, packed_seq_params=batch), device)
    expected = results(lambda *inputs: plain_attention(pack, *inputs), torch.float64)
    errors = [((a.cpu() - e).norm() / e.norm()).item() for a, e in zip(actual, expected, strict=True)]
    return {"errors": errors, "parts": len(batch.span_parts), "kernels": sorted(take_kernel_names())}
