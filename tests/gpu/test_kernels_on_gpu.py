"""The kernels and backends that only a GPU has, against the plain path. With a GPU, the other tests run on it too."""

import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from megatron_rl.actor.kernels import kernel_in_parts, split_spans
from megatron_rl.batching.examples import Example
from megatron_rl.batching.planning import PackingRules
from megatron_rl.batching.shards import shard_pack
from moe.dot_product import DotProduct
from moe.opening import open_model
from rollout.sglang.senders import SharedMemorySender
from rollout.types import Request, Sampling
from rollout.weight_source import Destination
from tests.support import tiny
from tests.support.harness import (
    EVERY_LOSS,
    ROUTER_LOSSES,
    assert_same_weights,
    compute_advantages,
    configure,
    embedded_engine,
    make_packs,
    run,
    snapshot,
    start_policy,
)
from tests.support.layout_runner import run_case, second_step_from
from tests.support.references import load_reference, response_logprobs, stored_tensors
from tests.support.trees import branching_samples

pytestmark = pytest.mark.gpu
needs_te = pytest.mark.skipif(find_spec("transformer_engine") is None, reason="needs Transformer Engine")
# Every token uses every expert, so that bf16 rounding cannot change a route.
ALL_EXPERTS = {"num_experts_per_tok": 12}
BF16 = {"model.dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("head_dim", "window", "soft_cap", "has_sinks"),
    [
        (16, None, None, False),
        (192, None, None, False),
        (256, 40, None, False),
        (64, None, None, True),
        (64, 40, None, True),
        (256, 40, 2.0, False),
    ],
)
@pytest.mark.parametrize(
    ("share", "cp", "branches"),
    [(True, 1, False), (True, 1, True), (False, 1, False), (False, 2, False), (True, 2, False), (True, 2, True)],
)
def test_bf16_attention_matches_fp32_blocks_on_the_cpu(share, cp, branches, head_dim, window, soft_cap, has_sinks):
    """It is FlashAttention, except under a soft cap."""
    samples = branching_samples() if branches else tiny.random_samples(longest=300)
    examples = [Example(sample, sample.size) for sample in samples]
    multiple = 2 * cp if cp > 1 else 1
    rules = PackingRules(token_cap=10**5, share_prompts=share, sequence_multiple=multiple, pack_multiple=multiple)
    [[pack]] = make_packs(examples, rules)
    shard, results = shard_pack(pack, cp - 1, cp), []
    dot_product = DotProduct(head_dim**-0.5, window, soft_cap)
    shapes = [*2 * [(len(shard.rows), 4, head_dim)], *2 * [(len(pack.tokens), 2, head_dim)], (4,)]
    for device, dtype in ((torch.device("cuda"), torch.bfloat16), (torch.device("cpu"), torch.float32)):
        torch.manual_seed(0)
        upstream, *inputs, sinks = (
            torch.randn(shape).bfloat16().to(device, dtype).requires_grad_() for shape in shapes
        )
        parts = split_spans(shard.spans, len(pack.tokens)) if branches and device.type == "cuda" else [shard.spans]
        kernel = kernel_in_parts(parts, device, dtype, dot_product, head_dim, has_sinks)
        output = kernel(*inputs, sinks if has_sinks else None)
        results.append([output, *torch.autograd.grad(output, [*inputs, sinks] if has_sinks else inputs, upstream)])
    for fast, plain in zip(*results, strict=True):
        assert (fast.float().cpu() - plain).norm() < 0.01 * plain.norm()


@pytest.mark.parametrize("top_k", [12, 3])
def test_the_bf16_engine_with_grouped_matmuls_matches_transformers(tiny_model, top_k):
    folder = tiny_model("qwen3_moe", num_experts_per_tok=top_k)
    reference = load_reference(folder)
    engine = embedded_engine(folder, torch.bfloat16)
    engine.load_weights([list(stored_tensors(folder).items())])
    requests = [Request(sample.prompt_ids, seed) for seed, sample in enumerate(tiny.random_samples())]
    completions = engine.generate(requests, Sampling(40, 1.0, frozenset(range(0, 1000, 20))))
    expected = [
        response_logprobs(reference, r.prompt_ids, done.ids) for r, done in zip(requests, completions, strict=True)
    ]
    errors = np.abs(np.concatenate([done.logprobs for done in completions]) - np.concatenate(expected))
    assert np.median(errors) < 0.03
    assert top_k < 12 or errors.max() < 0.15


def gradient(folder, settings):
    """The second update's gradient, at rate 0, so that the balance loss has a load to work from."""
    routed = ROUTER_LOSSES if open_model(folder).architecture.experts else {}
    config = configure(folder, EVERY_LOSS | routed | {"optimizer.lr": 0, "optimizer.clip_grad": None} | settings)
    policy = start_policy(config)
    for _ in range(2):
        policy.train(compute_advantages(tiny.random_samples(longest=60), config.algorithm))
    # A bf16 weight would round a step away, so the gradient buffers are read directly.
    stream = policy._workers.worker.actor._stream
    parts = {}
    for held_slice in (
        held_slice for bucket in stream._mine for held_slice in bucket if held_slice.parameter.requires_grad
    ):
        parts[held_slice.piece.part, held_slice.piece.rows.start] = (
            held_slice.parameter.main_grad[held_slice.rows].float().clone()
        )
    return parts


def assert_close_gradients(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for key, plain in expected.items():
        if key[0].role != "k_bias":  # Nearly cancels in the softmax, leaving mostly rounding.
            assert (actual[key] - plain).norm() <= tolerance * plain.norm(), key


@pytest.mark.parametrize("settings", [{}, {"trainer.share_prompts": False}, {"trainer.recompute": True}], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_bf16_gradients_match_fp32(tiny_model, family, settings):
    folder = tiny_model(family, **(ALL_EXPERTS if family != "llama" else {}))
    assert_close_gradients(gradient(folder, BF16 | settings), gradient(folder, {}), 0.1)


@needs_te
@pytest.mark.parametrize(
    "settings",
    [{}, {"trainer.share_prompts": False}, {"trainer.recompute": True}, {"model.megatron.moe_grouped_gemm": False}],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "granite_moe", "ling_lite"])
def test_transformer_engine_gradients_match_the_plain_layers(tiny_model, family, settings):
    folder = tiny_model(family, **(ALL_EXPERTS if family != "llama" else {}))
    assert_close_gradients(gradient(folder, BF16 | {"model.backend": "te"} | settings), gradient(folder, {}), 0.1)


@needs_te
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "qwen3_next", "gpt_oss", "gemma2", "gemma3", "olmoe"])
def test_transformer_engine_computes_each_kind_of_layer_as_the_plain_layers_do(tiny_model, family):
    """In fp32, because bf16's rounding would move values across these tiny models' caps and limits."""
    every_expert = {"topk_group": 3} | ALL_EXPERTS if "n_group" in tiny.FAMILIES[family] else ALL_EXPERTS
    folder = tiny_model(family, **({} if family.startswith("gemma") else every_expert))
    assert_close_gradients(gradient(folder, {"model.backend": "te"}), gradient(folder, {}), 0.1)


@needs_te
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_transformer_engine_loads_and_exports_bit_for_bit(tiny_model, tmp_path, family):
    start_policy(configure(tiny_model(family), {"model.backend": "te"})).export(tmp_path / "hf")
    assert_same_weights(stored_tensors(tmp_path / "hf"), stored_tensors(tiny_model(family)))


@pytest.mark.parametrize("backend", ["torch", pytest.param("te", marks=needs_te)])
def test_offloading_gives_the_gpu_back(tiny_model, backend):
    settings = BF16 | {"model.backend": backend, "algorithm.kl_coef": 0.1, "parallel.distributed_optimizer": True}
    config = configure(tiny_model("ling_lite", hidden_size=1024, moe_intermediate_size=512), settings)
    policy, examples = start_policy(config), compute_advantages(tiny.random_samples(), config.algorithm)
    first = policy.train(examples).metrics
    parameters, before = sum(map(torch.numel, snapshot(policy).values())), torch.cuda.memory_allocated()
    policy.offload(keep_weights=False)
    # Weights 2, reference 2, gradients 4, master weights 4 and moments 8.
    assert before - torch.cuda.memory_allocated() > 19.9 * parameters
    assert policy.train(examples).metrics["train/grad_norm"] == pytest.approx(first["train/grad_norm"], rel=0.1)


BORROWER = """
import base64, pickle, sys, torch
from torch.multiprocessing import reductions

def by_uuid(*arguments, rebuild=reductions.rebuild_cuda_tensor):  # As SGLang does.
    assert arguments[6] == str(torch.cuda.get_device_properties(0).uuid)
    return rebuild(*arguments[:6], 0, *arguments[7:])

reductions.rebuild_cuda_tensor = by_uuid
bucket = pickle.loads(base64.b64decode(open(sys.argv[1]).read()))
flat = bucket["flattened_tensor"]
tensors = {m.name: flat[m.start_idx : m.end_idx].view(m.dtype).view(m.shape).cpu() for m in bucket["metadata"]}
torch.save(tensors, sys.argv[2])
"""


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("backend", ["torch", pytest.param("te", marks=needs_te)])
def test_a_checkpoint_restores_weights_and_moments(tiny_model, tmp_path, backend, sharded):
    settings = {"model.backend": backend, "model.dtype": "bfloat16", "parallel.distributed_optimizer": sharded}
    settings |= {"optimizer": {"lr": 1.0, "eps": 1.0, "betas": [0.5, 0.7]}}
    case = {"model": tiny_model("ling_2"), "settings": settings, "samples": {}, "coded_layers": 0}
    _, first, second = run_case(case | {"save_to": tmp_path})["weights"]
    loaded, stepped = second_step_from(tmp_path, case)
    assert_same_weights(loaded, first)
    ours, theirs = (
        torch.cat([(end[name] - first[name]).float().flatten() for name in first]) for end in (stepped, second)
    )
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


def test_another_process_reads_the_weights_through_cuda_ipc(tiny_model, tmp_path):
    policy = start_policy(configure(tiny_model("ling_2"), BF16))
    policy.weights().open_senders(SharedMemorySender({0: 1}, listed=()), (Destination(0),))
    [metadata] = policy.weights().advance_senders(0)
    (tmp_path / "handle").write_text(metadata.access[0])
    result = run([sys.executable, "-c", BORROWER, tmp_path / "handle", tmp_path / "received"])
    assert result.returncode == 0, result.stderr
    policy.weights().close_senders()
    assert_same_weights(torch.load(tmp_path / "received"), snapshot(policy))
