"""The embedded engine's CUDA graphs on a GPU, against its eager paths and against transformers."""

import numpy as np
import pytest
import torch

from rollout.types import Sampling
from tests.support.harness import embedded_engine
from tests.support.references import load_reference, response_logprobs, stored_tensors
from tests.support.sampling_masks import sets_of
from tests.support.tiny import STOPS, interleaved_requests

pytestmark = pytest.mark.gpu


def start_engine(folder, dtype, decoding, weights=None):
    engine = embedded_engine(folder, dtype, max_batch=8, decoding=decoding)
    engine.load_weights([list((weights or stored_tensors(folder)).items())])
    return engine


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5"])
def test_in_fp32_graphs_give_the_tokens_of_batches_and_the_log_probs_of_transformers(tiny_model, family):
    folder = tiny_model(family)
    requests, sampling = interleaved_requests(), Sampling(36, 0.8, STOPS)
    engine = start_engine(folder, torch.float32, None)
    assert engine.decoding == "graphs"
    eager = start_engine(folder, torch.float32, "batches").generate(requests, sampling)
    completions = engine.generate(requests, sampling)
    # Other kernels round otherwise, and a draw may fall between the two results.
    assert sum(np.array_equal(one.ids, other.ids) for one, other in zip(completions, eager, strict=True)) >= 18
    reference = load_reference(folder)
    for request, done in zip(requests, completions, strict=True):
        expected = response_logprobs(reference, request.prompt_ids, done.ids, 0.8)
        np.testing.assert_allclose(done.logprobs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "limits"),
    [("llama", {"top_p": 0.5}), ("deepseek_v3", {}), ("qwen3_next", {"top_k": 20}), ("gpt_oss", {})],
)
def test_in_bf16_graphs_repeat_the_eager_step_also_after_a_weight_sync(tiny_model, family, limits):
    if family != "llama" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("torch has no grouped kernel for this GPU")
    folder = tiny_model(family)
    tensors = stored_tensors(folder)
    requests, sampling = interleaved_requests(), Sampling(36, 0.8, STOPS, routes=True, for_training=True, **limits)
    engine = start_engine(folder, torch.bfloat16, None, {name: each.flip(-1) for name, each in tensors.items()})
    assert engine.decoding == "graphs"
    engine.generate(requests, sampling)
    engine.load_weights([list(tensors.items())])
    eager = start_engine(folder, torch.bfloat16, "slots").generate(requests, sampling)
    for done, expected in zip(engine.generate(requests, sampling), eager, strict=True):
        np.testing.assert_array_equal(done.ids, expected.ids)
        np.testing.assert_array_equal(done.routes, expected.routes)
        np.testing.assert_allclose(done.logprobs, expected.logprobs, atol=1e-5)
        assert not limits or sets_of(done) == sets_of(expected)
