"""What `trainer.share_prompts` comes to, for published models on GPUs."""

import numpy as np
import pytest

from megatron_rl.batching.examples import Example
from megatron_rl.batching.shards import has_whole_sequences, shard_pack
from megatron_rl.runtime.hardware import Hardware
from megatron_rl.runtime.run_spec import resolve_run_spec
from megatron_rl.tools.plan.shapes import published_shape
from rollout.types import Sample
from tests.support.harness import configure, make_packs

LLAMA, QWEN3, DEEPSEEK = "meta-llama/Llama-3.1-8B-Instruct", "Qwen/Qwen3-30B-A3B", "deepseek-ai/DeepSeek-V3"


def resolve(source, cp, settings=None):
    common = {"model.backend": "te", "model.dtype": "bfloat16", "parallel.cp": cp, "trainer.micro_batch_tokens": 32768}
    config = configure(source, common | (settings or {}))
    return resolve_run_spec(config, published_shape(source), Hardware.assumed(on_gpu=True), cp)


def packs_of(run_spec, prompt, responses):
    ids = np.zeros(prompt, np.int32)
    [packs] = make_packs([Example(Sample(0, ids, np.ones(n, np.int32), 0.0), n) for n in responses], run_spec.packing)
    return packs


@pytest.mark.parametrize("cp", [1, 2, 8])
def test_auto_shares_a_long_prompt_and_leaves_a_short_one_to_the_ring(cp):
    run_spec = resolve(QWEN3, cp)
    assert run_spec.training_kernel == "transformer_engine"
    [pack] = packs_of(run_spec, 2048, 16 * [1025])
    assert len(pack.tokens) == 2048 + 16 * 1024
    assert all(has_whole_sequences(pack, cp) for pack in packs_of(run_spec, 100, 8 * [24000, 8000]))
    forced = resolve(QWEN3, cp, {"trainer.share_prompts": True})
    assert not any(has_whole_sequences(pack, cp) for pack in packs_of(forced, 100, 8 * [24000, 8000]))


@pytest.mark.parametrize("cp", [1, 2, 4])
def test_auto_starts_to_share_where_the_counted_copies_cost_what_the_saved_tokens_do(cp):
    # Llama's q, k, v and o, and its three MLP matrices, each with its input and its output. It has 8 key-value heads.
    token_values = 2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336)
    key_values = 2 * 8 * 128
    auto, forced = resolve(LLAMA, cp), resolve(LLAMA, cp, {"trainer.share_prompts": True})
    decisions = set()
    for prompt in range(8, 400, 8):
        [shared] = packs_of(forced, prompt, 16 * [1025])
        copies = sum(len(span.keys) for span in shard_pack(shared, 0, cp).spans)
        gain = 15 * prompt / cp * token_values / (copies * key_values)
        shares = not has_whole_sequences(packs_of(auto, prompt, 16 * [1025])[0], cp)
        decisions.add(shares)
        assert gain > 0.75 if shares else gain < 1  # The rule rounds a rank's copies of a response down to one.
    assert decisions == {False, True}


@pytest.mark.parametrize(("cp", "shares"), [(1, True), (2, True), (16, False)])
def test_latent_attentions_wide_keys_stop_auto_on_many_context_ranks(cp, shares):
    assert resolve(DEEPSEEK, cp).packing.share_prompts == shares


@pytest.mark.parametrize("unfused", [{"model.dtype": "float32"}, {"model.megatron.attention_backend": "unfused"}])
@pytest.mark.parametrize(("setting", "expected"), [("auto", ("transformer_engine", False)), (True, ("gpu", True))])
def test_the_unfused_backend_is_never_asked_to_share(unfused, setting, expected):
    run_spec = resolve(LLAMA, 1, unfused | {"trainer.share_prompts": setting})
    assert (run_spec.training_kernel, run_spec.packing.share_prompts) == expected
