"""The gated delta net's two steps along a pack's sequences. No state crosses from one sample to the next."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from more_itertools import map_reduce
from torch import Tensor

from megatron_rl.actor.transfers import to_device
from megatron_rl.batching.packs import Rows, Segment
from moe.delta_rule import ChunkedRule, RuleInputs
from moe.gated_delta import convolve

type Rule = Callable[[RuleInputs, Tensor | None], tuple[Tensor, Tensor]]
"""Takes sequences laid end to end and their first states, and gives their outputs and their last states."""

type RuleKind = Callable[[Sequence[int], torch.device], Rule]
"""Makes the rule for sequences of these lengths."""


class FusedRule:
    """`ChunkedRule` by flash-linear-attention's kernels, which need no loop on the host and save far less."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        bounds = np.cumsum([0, *lengths])
        self._bounds_on_host = torch.from_numpy(bounds)
        [self._bounds] = to_device(device, bounds)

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


class _Level(NamedTuple):
    """The segments that have equally many segments before them. They run in one call of a rule."""

    rows: Tensor
    rule: Rule
    parents: Tensor | None
    """For each of them, the number in the level above of the segment that it continues."""


class PackedDelta:
    """A shared prefix runs once, and each segment that follows it continues from a copy of its last state.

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
        by_depth = map_reduce(segments, lambda segment: len(segment.context))
        levels = [by_depth[depth] for depth in range(len(by_depth))]
        self._levels = [self._level(own, above, place_of_row) for above, own in pairwise([[], *levels])]
        outputs = np.concatenate([place_of_row[segment.rows] for level in levels for segment in level])
        self._output_of_place = self._index(np.argsort(outputs))

        # The convolution reads each segment behind the rows that precede it. Zeros stand in for missing ones.
        earlier = width - 1
        zeros = np.full(earlier, len(place_of_row))
        read = []
        for segment in segments:
            read.append(np.concatenate([zeros, place_of_row[segment.visible]])[-(earlier + len(segment.rows)) :])
        self._read = self._index(np.concatenate(read))
        gaps = earlier * np.repeat(np.arange(len(segments)), [len(segment.rows) for segment in segments])
        self._convolved_of_place = self._index((np.arange(len(place_of_row)) + gaps)[np.argsort(place_of_row)])

    def convolve(self, rows: Tensor, filters: Tensor) -> Tensor:
        read = F.pad(rows, (0, 0, 0, 1)).index_select(0, self._read)
        return convolve(read[None], filters).squeeze(0).index_select(0, self._convolved_of_place)

    def apply_rule(self, inputs: RuleInputs) -> Tensor:
        outputs = []
        states = None
        for rows, rule, parents in self._levels:
            if states is not None and parents is not None:
                states = states.index_select(0, parents)
            output, states = rule(RuleInputs(*(each.index_select(0, rows) for each in inputs)), states)
            outputs.append(output)
        joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return joined.index_select(0, self._output_of_place)

    def _level(self, segments: Sequence[Segment], above: Sequence[Segment], place_of_row: Rows) -> _Level:
        rows = np.concatenate([place_of_row[segment.rows] for segment in segments])
        rule = self._rule_kind([len(segment.rows) for segment in segments], self._device)
        number_of = {segment.rows: number for number, segment in enumerate(above)}
        parents = self._index(np.array([number_of[each.context[-1]] for each in segments])) if above else None
        return _Level(self._index(rows), rule, parents)

    def _index(self, rows: Rows) -> Tensor:
        return to_device(self._device, rows)[0]
