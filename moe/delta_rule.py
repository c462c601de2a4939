"""The gated delta rule in plain torch, for one token and for whole sequences.

Each head has a state `S`, of `[key_dim, value_dim]`. At each token the state decays, is corrected so that the token's
key recalls more of its value, and is then read with the query:

    S = exp(log_decay) * S
    S = S + outer(key, beta * (value - key @ S))
    output = query @ S

See "Gated Delta Networks: Improving Mamba2 with Delta Rule" (Yang, Kautz and Hatamizadeh, 2024).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64
_L2_EPS = 1e-6


class RuleInputs(NamedTuple):
    """Each has a row for each token, and then the value heads. Queries and keys are not yet normalised."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    log_decay: Tensor
    beta: Tensor

    def normalised(self) -> "RuleInputs":
        """In fp32, with keys of length 1 and queries of length `key_dim ** -0.5`."""
        queries, keys, values, log_decay, beta = (each.float() for each in self)
        return RuleInputs(_unit(queries) * queries.shape[-1] ** -0.5, _unit(keys), values, log_decay, beta)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + _L2_EPS).rsqrt()


def step(inputs: RuleInputs, states: Tensor) -> Tensor:
    """Advance each row's state by one token, in place, and return its output."""
    queries, keys, values, log_decay, beta = inputs.normalised()
    states *= log_decay.exp()[..., None, None]
    correction = beta[..., None, None] * (values[..., None, :] - keys[..., None, :] @ states)
    states.addcmul_(keys[..., None], correction)
    return (queries[..., None, :] @ states)[..., 0, :].to(inputs.values.dtype)


class ChunkedRule:
    """The rule over sequences of these lengths, laid end to end.

    Inside a chunk, the tokens' corrections solve one triangular system, and all chunks do so at once. Only the states
    between chunks take a loop. Its n-th round has the n-th chunk of every sequence that is long enough.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        size = min(CHUNK, max(lengths))
        ends = np.cumsum(lengths)
        longest_first = np.argsort(np.negative(lengths), kind="stable")
        starts = (ends - lengths)[longest_first] + np.arange(0, max(lengths), size)[:, None]
        stops = np.broadcast_to(ends[longest_first], starts.shape)
        exists = starts < stops
        rows = starts[exists, None] + np.arange(size)
        # Padding reads a row of zeros after the last token, which leaves a state as it is.
        rows = np.where(rows < stops[exists, None], rows, ends[-1])
        self._chunks_by_round: list[int] = exists.sum(1).tolist()
        self._rows = torch.from_numpy(rows).to(device, non_blocking=True)
        self._place_of_row = torch.from_numpy(np.argsort(rows, axis=None)[: ends[-1]]).to(device, non_blocking=True)
        self._longest_first = torch.from_numpy(longest_first).to(device, non_blocking=True)

    def __call__(self, inputs: RuleInputs, first_states: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The tokens' outputs, and each sequence's last state. States are fp32, and start at zero by default."""
        queries, keys, values, log_decay, beta = map(self._in_chunks, inputs.normalised())
        since_start = log_decay.cumsum(-1)[..., None]
        is_later = torch.ones(2 * [self._rows.shape[1]], dtype=torch.bool, device=keys.device).triu(1)
        decay_between = (since_start - since_start.mT).masked_fill(is_later, -torch.inf).exp()
        beta = beta[..., None]
        # A chunk's corrections are `from_values - from_state @ S`, where S is the state at its start.
        solved = torch.linalg.solve_triangular(
            beta * (keys @ keys.mT) * decay_between,
            beta * torch.cat([values, keys * since_start.exp()], -1),
            upper=False,
            unitriangular=True,
        )
        from_values, from_state = solved.split([values.shape[-1], keys.shape[-1]], -1)
        whole_chunk = since_start[..., -1:, :]
        keys_at_end = (keys * (whole_chunk - since_start).exp()).mT
        if first_states is None:
            first_states = keys.new_zeros(len(self._longest_first), keys.shape[1], keys.shape[-1], values.shape[-1])
        states, corrections, last_states = self._scan(
            first_states, from_values, from_state, keys_at_end, whole_chunk.exp()
        )
        output = (queries * since_start.exp()) @ states + ((queries @ keys.mT) * decay_between) @ corrections
        output = output.transpose(1, 2).flatten(0, 1).index_select(0, self._place_of_row)
        return output.to(inputs.values.dtype), last_states

    def _in_chunks(self, rows: Tensor) -> Tensor:
        """Rearrange `[tokens, heads, ...]` as `[chunks, heads, tokens of a chunk, ...]`."""
        padded = F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, 1))
        return padded.index_select(0, self._rows.flatten()).unflatten(0, self._rows.shape).transpose(1, 2)

    def _scan(self, first_states: Tensor, *by_chunk: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The state at the start of each chunk, each token's correction, and each sequence's last state."""
        state = first_states.index_select(0, self._longest_first)
        states = []
        corrections = []
        finished = []
        for from_values, from_state, keys, decay in zip(
            *(x.split(self._chunks_by_round) for x in by_chunk), strict=True
        ):
            if len(keys) < len(state):
                finished.append(state[len(keys) :])
                state = state[: len(keys)]
            states.append(state)
            corrections.append(from_values - from_state @ state)
            state = decay * state + keys @ corrections[-1]
        last_states = torch.cat([state, *reversed(finished)]).index_select(0, self._longest_first.argsort())
        return torch.cat(states), torch.cat(corrections), last_states
