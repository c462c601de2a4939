"""The router: route replay, and balance and z-losses that no packing or parallel layout can change.

Megatron's own router losses average within each micro-batch and take no token weights. These are sums over tokens
whose weights the driver fixed. Megatron's replay keeps a queue, which recompute in a pipeline reads in the wrong order.
Here routes travel with their micro-batch.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from megatron_rl.actor.micro_batch import MicroBatch
from megatron_rl.algorithms.totals import Metrics
from megatron_rl.config.trainer import RouterConfig
from megatron_rl.tracking.routers import RouterSums
from moe.architecture import ExpertLayers
from moe.routing import balance_terms, choose_experts, gates_of, log_scores_of, router_entropy, z_terms


class Router(TopKRouter):
    """An MoE layer's router. In the reference model it only routes. `start_training` adds replay and the losses."""

    def __init__(self, experts: ExpertLayers, device: torch.device, **megatron_args: Any) -> None:
        super().__init__(**megatron_args)
        self._experts = experts
        self._settings: RouterConfig | None = None
        # A buffer of our own: Megatron's would drift at every step, even a skipped one.
        bias = torch.zeros(experts.count, device=device) if experts.selection_bias else None
        self.register_buffer("selection_bias", bias)
        self.batch: MicroBatch | None = None
        self.last_load = torch.full((experts.count,), experts.top_k / experts.count, device=device)
        """Each expert's mean selection count over the previous update's whole batch."""
        self.tally = torch.zeros(experts.count + 2, device=device)
        """This update's load so far, then its balance loss and its z-loss."""
        self._health = torch.zeros(experts.count + 4, device=device)

    @property
    def layer(self) -> int:
        return self.layer_number - 1

    def start_training(self, settings: RouterConfig, bias_is_frozen: bool) -> None:
        """Turn on replay, the losses and the health figures. Call this once the starting weights are loaded."""
        self._settings = settings
        self._moe_index = sorted(self._experts.layers).index(self.layer)
        self._bias_rate = 0.0 if bias_is_frozen else settings.bias_update_rate
        self.start_weight = self.weight.detach().clone()
        self._start_logit_bias = None if self.bias is None else self.bias.detach().clone()
        self._start_bias = None if self.selection_bias is None else self.selection_bias.clone()

    def forward(self, hidden: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        logits = self.gating(hidden).view(-1, self._experts.count)
        chosen = choose_experts(logits, self._experts, self.selection_bias)
        batch = self.batch
        self.batch = None
        assert batch is not None
        settings = self._settings if self.training else None  # With LoRA, the reference's pass uses this router too.
        if settings:
            chosen = self._replay(batch, settings, hidden.detach(), logits.detach(), chosen)
        gates = gates_of(chosen, logits, self._experts)
        routing_map = self._routing_map(chosen)
        # Under recompute a layer runs twice, and only the second run has gradients.
        if settings and (torch.is_grad_enabled() or batch.counts_load):
            gates = self._attach_losses(batch.router_weights, settings, logits, gates, routing_map)
        return torch.zeros_like(logits).scatter(1, chosen, gates.to(logits.dtype)), routing_map

    def set_load(self, load: Tensor) -> None:
        """Take an update's expert load for the next balance loss, and move the selection bias against it."""
        self.last_load = load
        if self._bias_rate:  # Rounded, so that an exact tie with the mean is one on any layout.
            self.selection_bias += self._bias_rate * (load.mean() - load).round(decimals=6).sign()

    def take_sums(self) -> RouterSums:
        """Return and reset this rank's sums for the step's health figures."""
        figures = self._health.double().cpu().numpy()
        self._health = torch.zeros_like(self._health)
        start = self.start_weight.float()
        moved = (self.weight.detach().float() - start).norm() / start.norm().clamp(min=torch.finfo().tiny)
        rows, entropy, agreement, drift = figures[-4:]
        return RouterSums(self.layer, figures[:-4], rows, entropy, agreement, drift, moved.item())

    def _replay(self, batch: MicroBatch, settings: RouterConfig, hidden: Tensor, logits: Tensor, own: Tensor) -> Tensor:
        """The experts to use, where the router by itself would use `own`."""
        state = batch.state
        index = self._moe_index
        chosen = own
        engine = None
        if batch.engine_routes is not None:
            engine = torch.where(batch.router_weights[:, None] > 0, batch.engine_routes[:, index], own)
        if settings.replay == "rollout" and engine is not None:  # Text that is only scored has no routes.
            chosen = engine
        if index not in state.routed_layers:
            state.routed_layers.add(index)
            self._measure(batch.router_weights, hidden, logits, own, chosen, engine)
            if settings.replay == "trainer" or settings.shift_weighting:
                state.old_routes[index] = chosen.to(torch.int16)
            if settings.shift_weighting:
                state.old_log_scores[index] = log_scores_of(chosen, logits, self._experts)
            return chosen
        if settings.shift_weighting:
            log_scores = log_scores_of(state.old_routes[index].long(), logits, self._experts)
            state.shifts[index] = (log_scores - state.old_log_scores[index]).abs().mean(-1)
        return state.old_routes[index].long() if settings.replay == "trainer" else chosen

    def _measure(
        self, weights: Tensor, hidden: Tensor, logits: Tensor, own: Tensor, chosen: Tensor, engine: Tensor | None
    ) -> None:
        """Add a pack's expert load, entropy, agreement with the engine and drift from the start to the health sums."""
        start_logits = F.linear(hidden.flatten(0, -2).to(logits.dtype), self.start_weight.to(logits.dtype))
        if self._start_logit_bias is not None:
            start_logits += self._start_logit_bias
        start_choice = choose_experts(start_logits, self._experts, self._start_bias)
        own_map = self._routing_map(own)
        figures = [
            torch.ones_like(weights),
            router_entropy(logits, self._experts),
            torch.full_like(weights, torch.nan) if engine is None else own_map.gather(1, engine).all(1),
            ~own_map.gather(1, start_choice).all(1),
        ]
        self._health += weights @ torch.column_stack([self._routing_map(chosen), *figures])

    def _routing_map(self, chosen: Tensor) -> Tensor:
        return chosen.new_zeros(len(chosen), self._experts.count, dtype=torch.bool).scatter_(1, chosen, True)

    def _attach_losses(
        self, weights: Tensor, settings: RouterConfig, logits: Tensor, gates: Tensor, routing_map: Tensor
    ) -> Tensor:
        layers = len(self._experts.layers)
        balance = weights @ balance_terms(logits, self._experts, self.last_load) / layers
        z = weights @ z_terms(logits) / layers
        self.tally += torch.cat([weights @ routing_map.float(), torch.stack([balance, z]).detach()])
        if not (settings.balance_coef or settings.z_coef):
            return gates
        return MoEAuxLossAutoScaler.apply(gates, settings.balance_coef * balance + settings.z_coef * z)


def feed_router(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A hook that gives the router its pack. In a pipeline, the one being recomputed is not the last that ran."""
    layer.get_submodule("mlp.router").batch = kwargs["packed_seq_params"]


def router_losses(routers: Sequence[Router]) -> Metrics:
    """This rank's part of the current update's balance loss and z-loss."""
    if not routers:
        return {}
    balance, z = torch.stack([router.tally[-2:] for router in routers]).sum(0).tolist()
    return {"balance_loss": balance, "z_loss": z}


def finish_router_update(routers: Sequence[Router], applied: bool) -> None:
    """Reset the routers' sums. If the update was applied, its expert load serves the next one."""
    if routers and applied:
        loads = torch.stack([router.tally[:-2] for router in routers])
        dist.all_reduce(loads, group=parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True))
        for router, load in zip(routers, loads, strict=True):
            router.set_load(load)
    for router in routers:
        router.tally.zero_()
