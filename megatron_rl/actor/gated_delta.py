"""The gated delta net in Megatron."""

import logging
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.mappings import all_to_all
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor

from megatron_rl.actor.delta_kernels import FusedRule, RuleKind
from megatron_rl.actor.kernel_names import note_kernel
from megatron_rl.actor.layers import replicated_parameter, rms_norm, sharded_parameter
from megatron_rl.actor.micro_batch import MicroBatch
from megatron_rl.actor.own_attention import OwnAttention, head_fields
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.utils.extras import install_command
from moe.delta_rule import ChunkedRule
from moe.gated_delta import GatedDeltaNet

_log = logging.getLogger(__name__)
_RULE_NAMES: dict[RuleKind, str] = {
    FusedRule: "flash-linear-attention's gated delta rule",
    ChunkedRule: "the gated delta rule in plain torch",
}


def config_fields(attention: GatedDeltaNet) -> dict[str, Any]:
    return head_fields(attention.heads, attention.key_dim)


def adapt_spec(layer: TransformerLayerSubmodules, attention: GatedDeltaNet, run_spec: RunSpec) -> None:
    hardware = run_spec.hardware
    if hardware.on_gpu and run_spec.dtype == torch.bfloat16 and not hardware.fla and torch.distributed.get_rank() == 0:
        _warn_of_plain_rule()
    rule_kind = FusedRule if run_spec.kernel_of(attention) == "fla" else ChunkedRule
    DeltaAttention.put_into(layer, attention, rule_kind=rule_kind)


@cache
def _warn_of_plain_rule() -> None:
    _log.warning(
        "The gated delta nets run in plain torch, which is slower and needs more memory than `plan` expects. "
        "For flash-linear-attention's kernels, run: %s",
        install_command("fla"),
    )


class DeltaAttention(OwnAttention):
    """A state must see its sequence in order, so context-parallel ranks trade their rows for a share of the heads."""

    def __init__(
        self,
        attention: GatedDeltaNet,
        rule_kind: RuleKind,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        **_: Any,
    ) -> None:
        super().__init__(config, pg_collection)
        self._rule_kind = rule_kind
        self._held = _share(attention, self._tensor_group.size())
        """The heads whose weights this rank holds."""
        self._computed = _share(self._held, self._context_group.size())
        """The heads that it computes."""
        self.in_proj = self._column_parallel(config.hidden_size, sum(attention.projected.values()))
        self.convolution = sharded_parameter(config, sum(self._held.convolved.values()), attention.convolution_width)
        self.log_decay_rate = sharded_parameter(config, self._held.value_heads)
        self.decay_bias = sharded_parameter(config, self._held.value_heads)
        self.out_norm = replicated_parameter(config, attention.value_dim)
        self.out_proj = self._row_parallel(attention.convolved["v"], config.hidden_size)

    def forward(self, hidden: Tensor, *, packed_seq_params: MicroBatch, **_: Any) -> tuple[Tensor, None]:
        attention = self._computed
        pack = packed_seq_params.delta_kernels(attention.convolution_width, self._rule_kind)
        note_kernel(_RULE_NAMES[self._rule_kind])
        projection, _ = self.in_proj(hidden)
        mixed, gate, beta_logits, decay_logits = attention.split(self._to_own_heads(projection.squeeze(1)))
        filters = [self._own_rows(part) for part in self.convolution.split(list(self._held.convolved.values()))]
        convolved = pack.convolve(mixed, torch.cat(filters))
        log_decay = attention.log_decay(
            decay_logits, self._own_rows(self.log_decay_rate), self._own_rows(self.decay_bias)
        )
        output = pack.apply_rule(attention.rule_inputs(convolved, log_decay, beta_logits))
        output = attention.gated(rms_norm(output, self.out_norm, attention.norm.eps), gate)
        return self.out_proj(self._to_own_tokens(output)[:, None])

    def _own_rows(self, weight: Tensor) -> Tensor:
        return weight.chunk(self._context_group.size())[self._context_group.rank()]

    def _to_own_heads(self, projection: Tensor) -> Tensor:
        """From this rank's tokens with all its held heads, to all ranks' tokens with the heads that it computes."""
        ranks = self._context_group.size()
        if ranks == 1:
            return projection
        parts = projection.split(list(self._held.projected.values()), -1)
        by_rank = torch.cat([part.unflatten(-1, (ranks, -1)).transpose(0, 1) for part in parts], -1)
        return all_to_all(self._context_group, by_rank.flatten(0, 1))

    def _to_own_tokens(self, output: Tensor) -> Tensor:
        ranks = self._context_group.size()
        if ranks == 1:
            return output
        return all_to_all(self._context_group, output).unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1)


def _share(attention: GatedDeltaNet, ranks: int) -> GatedDeltaNet:
    """The attention of one of these ranks, which split the heads."""
    return replace(attention, heads=attention.heads // ranks, value_heads=attention.value_heads // ranks)
