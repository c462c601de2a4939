"""The kernels that run along a pack's sequences, against each sequence computed alone, token by token and in fp64."""

from itertools import chain, pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_rl.actor import kernels
from megatron_rl.actor.delta_kernels import PackedDelta
from megatron_rl.actor.kernels import attention_kernel, flash_kernel, kernel_in_parts, split_spans
from megatron_rl.batching.packs import Segment
from megatron_rl.batching.shards import Span
from moe.delta_rule import RuleInputs
from moe.dot_product import DotProduct

CPU = torch.device("cpu")
# A prompt with a long and two short responses, a lone token, and a prompt that is shorter than the convolution.
# Then branches below one of the short responses, where the convolution reaches back through three segments.
SEGMENTS = [
    Segment(range(70)),
    Segment(range(70, 370), (range(70),)),
    Segment(range(370, 371), (range(70),)),
    Segment(range(371, 380), (range(70),)),
    Segment(range(380, 381)),
    Segment(range(381, 383)),
    Segment(range(383, 447), (range(381, 383),)),
    Segment(range(447, 448), (range(70), range(370, 371))),
    Segment(range(448, 455), (range(70), range(370, 371), range(447, 448))),
    Segment(range(455, 457), (range(70), range(370, 371), range(447, 448))),
    Segment(range(457, 462), (range(70), range(370, 371))),
]
ROWS = SEGMENTS[-1].rows.stop
SPANS = [Span(len(rows), np.array([*chain(*context), *rows])) for rows, context in SEGMENTS]


def random_inputs(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def assert_same_with_gradients(actual, expected, inputs):
    upstream = torch.randn(actual.shape, generator=torch.Generator().manual_seed(1))
    results = ([each, *torch.autograd.grad(each, inputs, upstream)] for each in (actual, expected.float()))
    for ours, theirs in zip(*results, strict=True):
        assert theirs.abs().max() > 0.1
        torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


def plain_attention(queries, keys, values, sinks, window, cap):
    outputs = []
    for span in SPANS:
        q, k, v = (each.double()[span.keys] for each in (queries, keys, values))
        scores = 0.4 * torch.einsum("ihd,jhd->hij", q, k.repeat_interleave(2, 1))
        scores = cap * (scores / cap).tanh() if cap else scores
        weights = scores.exp().tril().triu(1 - (window or ROWS))
        total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
        outputs.append(torch.einsum("hij,jhd->ihd", weights / total, v.repeat_interleave(2, 1))[-span.queries :])
    return torch.cat(outputs)


def check_attention(kernel, window, cap, has_sinks):
    *inputs, sinks = random_inputs((ROWS, 4, 8), (ROWS, 2, 8), (ROWS, 2, 8), (4,))
    sinks = sinks if has_sinks else None
    expected = plain_attention(*inputs, sinks, window, cap)
    assert_same_with_gradients(kernel(*inputs, sinks), expected, [*inputs, sinks] if has_sinks else inputs)


@pytest.mark.parametrize("window", [None, 2, 6, 100, 290])
@pytest.mark.parametrize(("cap", "has_sinks"), [(None, False), (1.5, False), (None, True)])
def test_attention_in_blocks(window, cap, has_sinks):
    kernel = attention_kernel(SPANS, CPU, torch.float32, DotProduct(0.4, window, cap), 8, has_sinks)
    check_attention(kernel, window, cap, has_sinks)


def flash_sequences(queries, keys, query_ends, key_ends, scale, window_size_left, window_size_right):
    """Each sequence's rows and scores. FlashAttention aligns its window to the last key, and -1 means no limit."""
    for (first, last), (start, stop) in zip(pairwise(query_ends.tolist()), pairwise(key_ends.tolist()), strict=True):
        scores = scale * torch.einsum("ihd,jhd->hij", queries[first:last], keys[start:stop])
        ahead = torch.arange(start - stop, 0) - torch.arange(first - last, 0)[:, None]
        hidden = (ahead > window_size_right) | ((window_size_left >= 0) & (ahead < -window_size_left))
        yield slice(first, last), slice(start, stop), scores.masked_fill(hidden, -torch.inf)


def flash_forward(q, k, v, query_ends, key_ends, *_, scale, window_size_left, window_size_right, **__):
    output, log_total = torch.empty_like(q), torch.empty(q.shape[1], len(q))
    for own, seen, scores in flash_sequences(q, k, query_ends, key_ends, scale, window_size_left, window_size_right):
        output[own] = torch.einsum("hij,jhd->ihd", scores.softmax(-1), v[seen])
        log_total[:, own] = scores.logsumexp(-1)
    return output, log_total, *(torch.empty(0) for _ in range(3))


def flash_backward(d_output, q, k, v, output, log_total, query_ends, key_ends, *_, scale, **window):
    """Algorithm 2 of the FlashAttention-2 paper, which trusts the output and the log-sum-exp that it is given."""
    d_q, d_k, d_v = map(torch.empty_like, (q, k, v))
    for own, seen, scores in flash_sequences(q, k, query_ends, key_ends, scale, **window):
        weights = (scores - log_total[:, own, None]).exp()
        along = (d_output[own] * output[own]).sum(-1).T[..., None]
        d_scores = scale * weights * (torch.einsum("ihd,jhd->hij", d_output[own], v[seen]) - along)
        d_q[own] = torch.einsum("hij,jhd->ihd", d_scores, k[seen])
        d_k[seen] = torch.einsum("hij,ihd->jhd", d_scores, q[own])
        d_v[seen] = torch.einsum("hij,ihd->jhd", weights, d_output[own])
    return d_q, d_k, d_v


@pytest.mark.parametrize("window", [None, 2, 100])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_what_is_asked_of_flash_attention(window, has_sinks):
    """torch's wrappers are the real ones. Only its two CUDA kernels are replaced, by their formulas."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        check_attention(flash_kernel(SPANS, CPU, DotProduct(0.4, window)), window, None, has_sinks)


@pytest.mark.parametrize(
    ("is_flash", "window", "has_sinks"),
    [(False, None, False), (False, 6, True), (True, None, False), (True, 100, True)],
)
def test_attention_in_parts_saves_no_copies_of_keys(monkeypatch, is_flash, window, has_sinks):
    if is_flash:
        monkeypatch.setattr(kernels, "attention_kernel", lambda spans, *options: flash_kernel(spans, CPU, options[2]))
    kernel = kernel_in_parts(split_spans(SPANS, ROWS), CPU, torch.float32, DotProduct(0.4, window), 8, has_sinks)
    *inputs, sinks = random_inputs((ROWS, 4, 8), (ROWS, 2, 8), (ROWS, 2, 8), (4,))
    saved = set()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        check_attention(kernel, window, None, has_sinks)
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.add(each.untyped_storage().data_ptr()), id):
            kernel(*inputs, sinks if has_sinks else None)
    assert {each.data_ptr() for each in inputs} <= saved <= {0, *(each.data_ptr() for each in (*inputs, sinks))}


@pytest.mark.parametrize("width", [1, 4])
def test_the_convolution_reads_only_a_tokens_own_sequence(width):
    rows, filters = random_inputs((ROWS, 5), (5, width))
    place = np.random.default_rng(0).permutation(ROWS)
    expected = []
    for span in SPANS:
        padded = F.pad(rows.double()[place[span.keys]], (0, 0, width - 1, 0))
        expected.append((padded.unfold(0, width, 1) * filters).sum(-1)[-span.queries :])
    actual = PackedDelta(SEGMENTS, place, CPU, width).convolve(rows, filters)[place]
    assert_same_with_gradients(actual, torch.cat(expected), [rows, filters])


@pytest.mark.parametrize("decay_rate", [0.01, 30.0], ids=["long memory", "decays that underflow"])
def test_each_segment_continues_from_the_state_of_its_prefix(decay_rate):
    inputs = random_inputs((ROWS, 2, 6), (ROWS, 2, 6), (ROWS, 2, 5), (ROWS, 2), (ROWS, 2))
    rule = RuleInputs(*inputs[:3], -decay_rate * inputs[3].sigmoid() ** 4, inputs[4].sigmoid())
    place = np.random.default_rng(0).permutation(ROWS)
    expected = []
    for span in SPANS:
        state, outputs = torch.zeros(2, 6, 5, dtype=torch.float64), []
        for query, key, value, log_decay, beta in zip(*(each.double()[place[span.keys]] for each in rule), strict=True):
            query, key = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (query, key))
            state = state * log_decay.exp()[:, None, None]
            error = value - torch.einsum("hk,hkv->hv", key, state)
            state = state + torch.einsum("h,hk,hv->hkv", beta, key, error)
            outputs.append(torch.einsum("hk,hkv->hv", query, state) / 6**0.5)
        expected += outputs[-span.queries :]
    actual = PackedDelta(SEGMENTS, place, CPU, 4).apply_rule(rule)[place]
    results = [
        [each, *torch.autograd.grad(each.square().sum(), inputs, retain_graph=True)]
        for each in (actual, torch.stack(expected).float())
    ]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()
