"""The gated delta net's two steps along a pack's sequences. No state crosses from one sample to the next."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.batching.packs import Segment
from megatron_rl.batching.shards import Rows
from moe.delta_rule import ChunkedRule, RuleInputs
from moe.gated_delta import convolve

type Rule = Callable[[RuleInputs, Tensor | None], tuple[Tensor, Tensor]]
"""Takes sequences laid end to end and their first states, and gives their outputs and their last states."""

type RuleKind = Callable[[Sequence[int], torch.device], Rule]
"""Makes the rule for sequences of these lengths."""


class FusedRule:
    """`ChunkedRule` by flash-linear-attention's kernels, which need no loop on the host and save far less."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._bounds_on_host = torch.from_numpy(np.cumsum([0, *lengths]))
        self._bounds = self._bounds_on_host.to(device)

    def __call__(self, inputs: RuleInputs, first_states: Tensor | None = None) -> tuple[Tensor, Tensor]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        output, last_states = chunk_gated_delta_rule(
            *(each[None] for each in inputs),
            initial_state=first_states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=self._bounds,
            cu_seqlens_cpu=self._bounds_on_host,
        )
        return output.squeeze(0), last_states


class _Sequences(NamedTuple):
    """Segments that run in one call of a rule."""

    rows: Tensor
    rule: Rule


class PackedDelta:
    """A shared prompt runs once, and each of its responses continues from a copy of its last state.

    `place_of_row` says where each of the pack's rows lies in the tensors that are passed in and returned.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        place_of_row: Rows,
        device: torch.device,
        width: int,
        rule_kind: RuleKind = ChunkedRule,
    ) -> None:
        self._device = device
        self._rule_kind = rule_kind
        prompts = [segment for segment in segments if not segment.context]
        responses = [segment for segment in segments if segment.context]
        self._prompts = self._sequences(prompts, place_of_row)
        self._responses = self._sequences(responses, place_of_row) if responses else None
        number_of = {segment.rows: number for number, segment in enumerate(prompts)}
        self._prompt_of_response = self._index(np.array([number_of[each.context] for each in responses], np.int64))
        outputs = np.concatenate([place_of_row[segment.rows] for segment in (*prompts, *responses)])
        self._output_of_place = self._index(np.argsort(outputs))

        # The convolution reads each segment behind the rows that precede it. Zeros stand in for missing ones.
        earlier = width - 1
        zeros = np.full(earlier, len(place_of_row))
        read = []
        for rows, context in segments:
            before = np.concatenate([zeros, place_of_row[context.start : context.stop]])
            read += [before[len(before) - earlier :], place_of_row[rows]]
        self._read = self._index(np.concatenate(read))
        gaps = earlier * np.repeat(np.arange(len(segments)), [len(segment.rows) for segment in segments])
        self._convolved_of_place = self._index((np.arange(len(place_of_row)) + gaps)[np.argsort(place_of_row)])

    def convolve(self, rows: Tensor, filters: Tensor) -> Tensor:
        read = F.pad(rows, (0, 0, 0, 1)).index_select(0, self._read)
        return convolve(read[None], filters).squeeze(0).index_select(0, self._convolved_of_place)

    def apply_rule(self, inputs: RuleInputs) -> Tensor:
        output, states = self._run(self._prompts, inputs, None)
        if self._responses:
            continued, _ = self._run(self._responses, inputs, states.index_select(0, self._prompt_of_response))
            output = torch.cat([output, continued])
        return output.index_select(0, self._output_of_place)

    def _run(self, sequences: _Sequences, inputs: RuleInputs, states: Tensor | None) -> tuple[Tensor, Tensor]:
        return sequences.rule(RuleInputs(*(each.index_select(0, sequences.rows) for each in inputs)), states)

    def _sequences(self, segments: Sequence[Segment], place_of_row: Rows) -> _Sequences:
        rows = np.concatenate([place_of_row[segment.rows] for segment in segments])
        lengths = [len(segment.rows) for segment in segments]
        return _Sequences(self._index(rows), self._rule_kind(lengths, self._device))

    def _index(self, rows: Rows) -> Tensor:
        return torch.from_numpy(rows).to(self._device)
