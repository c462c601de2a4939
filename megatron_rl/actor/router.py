"""The router, with balance and z-losses that no packing or parallel layout can change.

Megatron's own router losses average within each micro-batch and take no token weights. These are sums over tokens
whose weights the driver fixed.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from megatron_rl.config.schema import RouterConfig
from moe.architecture import Experts
from moe.routing import balance_terms, route, z_terms


class Router(TopKRouter):
    def __init__(self, experts: Experts, losses: RouterConfig, device: torch.device, **megatron_args: Any) -> None:
        super().__init__(**megatron_args)
        self._experts, self._losses = experts, losses
        # A buffer of our own: Megatron's would drift at every step, even a skipped one.
        bias = torch.zeros(experts.count, device=device) if experts.selection_bias else None
        self.register_buffer("selection_bias", bias)
        self.token_weights = torch.empty(0)
        self.last_load = torch.full((experts.count,), experts.top_k / experts.count, device=device)
        """Each expert's mean selection count over the previous update's whole batch."""
        self.tally = torch.zeros(experts.count + 2, device=device)
        """This update's load so far, then its balance loss and its z-loss."""

    def routing(self, logits: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        logits = logits.view(-1, self._experts.count)
        chosen, gates = route(logits, self._experts, self.selection_bias)
        routing_map = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)
        # Under recompute a layer runs twice, and only the second run has gradients.
        if torch.is_grad_enabled():
            gates = self._attach_losses(logits, gates, routing_map)
        return torch.zeros_like(logits).scatter(1, chosen, gates), routing_map

    def _attach_losses(self, logits: Tensor, gates: Tensor, routing_map: Tensor) -> Tensor:
        weights, layers = self.token_weights, len(self._experts.layers)
        balance = weights @ balance_terms(logits, self._experts, self.last_load) / layers
        z = weights @ z_terms(logits) / layers
        self.tally += torch.cat([weights @ routing_map.float(), torch.stack([balance, z]).detach()])
        if not (self._losses.balance_coef or self._losses.z_coef):
            return gates
        return MoEAuxLossAutoScaler.apply(gates, self._losses.balance_coef * balance + self._losses.z_coef * z)


def feed_router(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A hook before each MoE layer. In a pipeline, the pack being recomputed is not the one that last ran forward."""
    layer.get_submodule("mlp.router").token_weights = kwargs["packed_seq_params"].router_weights


def close_update(routers: Sequence[Router], applied: bool) -> dict[str, float]:
    """Adopt this update's load for the next one, and return this rank's share of the router losses."""
    if not routers:
        return {}
    tallies = torch.stack([router.tally for router in routers])
    balance, z = tallies[:, -2:].sum(0).tolist()
    dist.all_reduce(tallies, group=parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True))
    for router, tally in zip(routers, tallies, strict=True):
        router.tally.zero_()
        if applied:
            router.last_load = tally[:-2]
    return {"router/balance_loss": balance, "router/z_loss": z}
