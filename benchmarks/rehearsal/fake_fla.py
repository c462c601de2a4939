"""A stand-in for flash-linear-attention's gated delta rule. It makes and saves the tensors that release 0.6.2 does."""

import sys
import types
from typing import Any

import torch
from torch import Tensor

from .dispatch import require_resident
from .meter import METER

_CHUNK = 64


def _launch(*tensors: Tensor | None) -> None:
    present = [each for each in tensors if each is not None]
    require_resident("the gated delta rule", present)
    METER.launch(present)


def _states_of_chunks(keys: Tensor, values: Tensor, lengths: list[int]) -> Tensor:
    chunks = sum(-(-length // _CHUNK) for length in lengths)
    return keys.new_empty(chunks, *keys.shape[2:], values.shape[-1])


class _Rule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lengths: list[int], first_states: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys, values, log_decay, beta = (each.contiguous() for each in inputs)
        unit_queries, unit_keys, from_state = map(torch.empty_like, (queries, keys, keys))
        from_values, corrections, output = map(torch.empty_like, (values, values, values))
        solved = keys.new_empty(*beta.shape, _CHUNK)
        states = _states_of_chunks(keys, values, lengths)
        last_states = keys.new_empty(len(lengths), *states.shape[1:], dtype=torch.float32)
        _launch(queries, unit_queries)
        _launch(keys, unit_keys)
        _launch(unit_keys, values, log_decay, beta, solved, from_state, from_values)
        _launch(unit_keys, from_state, from_values, first_states, states, corrections, last_states)
        _launch(unit_queries, unit_keys, corrections, states, output)
        ctx.save_for_backward(unit_queries, unit_keys, values, log_decay, beta, solved, first_states)
        ctx.lengths = lengths
        return output, last_states

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_last_states: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, solved, first_states = ctx.saved_tensors
        queries, keys, values, log_decay, beta = inputs
        from_state = torch.empty_like(keys)
        from_values, corrections, d_corrections = map(torch.empty_like, (values, values, values))
        states, d_states = (_states_of_chunks(keys, values, ctx.lengths) for _ in range(2))
        d_first_states = None if first_states is None else torch.empty_like(first_states)
        gradients = [torch.empty_like(each) for each in inputs]
        _launch(keys, values, log_decay, beta, solved, from_state, from_values)
        _launch(keys, from_state, from_values, first_states, states, corrections)
        _launch(queries, keys, d_output, d_corrections)
        _launch(queries, keys, from_state, d_output, d_corrections, d_last_states, d_states, d_first_states)
        _launch(*inputs, corrections, states, d_output, d_states, d_corrections, *gradients)
        return None, d_first_states, *gradients


def chunk_gated_delta_rule(
    *inputs: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
    cu_seqlens: Tensor,
    cu_seqlens_cpu: Tensor,
) -> tuple[Tensor, Tensor]:
    """It takes only the keywords that the trainer gives, since the real function ignores a misspelt one."""
    lengths = cu_seqlens_cpu.diff().tolist()
    if {each.shape[:2] for each in inputs} != {(1, sum(lengths))} or not cu_seqlens.is_cuda:
        raise ValueError("packed sequences must be one batch row, with their bounds on the GPU")
    if initial_state is not None and len(initial_state) != len(lengths):
        raise ValueError(f"{len(lengths)} sequences have {len(initial_state)} first states")
    return _Rule.apply(lengths, initial_state, *inputs)


def pretend_fla() -> None:
    """Put the stand-in in the library's place, also where the library is installed."""
    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
        sys.modules[name] = types.ModuleType(name)
    vars(sys.modules["fla.ops.gated_delta_rule"]).update(chunk_gated_delta_rule=chunk_gated_delta_rule)
