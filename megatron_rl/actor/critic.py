"""One rank of PPO's critic: the starting model, with a value head in place of its own, and its own optimizer."""

from dataclasses import replace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel.mappings import gather_from_sequence_parallel_region
from torch import Tensor

from megatron_rl.actor.auxiliary import AuxiliaryModel
from megatron_rl.actor.micro_batch import MicroBatch
from megatron_rl.actor.process_reward import RankProcessReward
from megatron_rl.actor.shared_base import SharedBase
from megatron_rl.algorithms.objectives import value_loss
from megatron_rl.runtime.run_spec import RunSpec
from moe.reader import PartReader


class RankCritic(AuxiliaryModel):
    def __init__(self, run_spec: RunSpec, device: torch.device, reader: PartReader, shared: SharedBase | None) -> None:
        config = run_spec.config
        optimizer = config.critic.model_dump(include={"weight_decay", "clip_grad"})
        own = replace(run_spec, config=config.with_values("optimizer", **optimizer), role="critic")
        super().__init__(own, device, _values, reader, shared)

    def _loss(self, batch: MicroBatch, output: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        clip = self._run_spec.config.critic.value_clip
        terms, clipped = value_loss(output[0], batch.target("value"), batch.target("return"), clip)
        loss = (terms * batch.target("weight")).sum()
        return loss, {"loss": loss.detach(), "clipped": clipped.sum(), "tokens": torch.tensor(len(terms))}


def build_critic(
    run_spec: RunSpec, device: torch.device, reader: PartReader, shared: SharedBase | None
) -> AuxiliaryModel | None:
    """The model that learns beside the policy, if the algorithm has one."""
    if run_spec.config.algorithm.has_process_reward:
        return RankProcessReward(run_spec, device, reader, shared)
    return RankCritic(run_spec, device, reader, shared) if run_spec.config.method.advantage == "gae" else None


def _values(*, hidden_states: Tensor, output_layer: Any, context: MicroBatch, **_: Any) -> Tensor:
    """Megatron's `output_processor`. Returns `[1, targets]`: the value of the state that each target is chosen in."""
    group = parallel_state.get_tensor_model_parallel_group()
    if group.size() > 1:  # Each rank has the whole head, and so the whole gradient.
        hidden_states = gather_from_sequence_parallel_region(hidden_states, False, group=group)
    return output_layer.value.float() @ hidden_states[:, 0].float().index_select(0, context.target("row")).T
