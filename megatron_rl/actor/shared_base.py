"""With LoRA, a model that trains beside the policy, such as the critic, uses the policy's frozen weights."""

from collections.abc import Sequence

import torch
from megatron.core.models.gpt import GPTModel

from megatron_rl.actor import weights
from megatron_rl.actor.model import build_stages
from megatron_rl.actor.offload import OffloadedTensors
from megatron_rl.runtime.run_spec import RunSpec
from moe.reader import PartReader


class SharedBase:
    """The policy's base on this rank. A `Network` that is given it makes no copy of it."""

    def __init__(self, held: Sequence[weights.ParameterSlice], offloaded: OffloadedTensors) -> None:
        self._held = held
        self.parameters = {each.piece: each.parameter for each in held}
        self.offloaded = offloaded
        """The policy offloads these weights, and whoever needs them next restores them."""

    def build_stages(self, run_spec: RunSpec, device: torch.device, reader: PartReader) -> list[GPTModel]:
        """Stages whose parameters are views of the policy's.

        Megatron allocates weights as it builds a model, and two bases may not fit. So the policy's make room
        meanwhile, and are then read again.
        """
        emptied = OffloadedTensors(keep_values=False)
        emptied.offload(self.parameters.values())
        stages = build_stages(run_spec, device)
        shared = [each for each in weights.parameter_slices(stages, run_spec) if each.piece in self.parameters]
        OffloadedTensors(keep_values=False).offload(each.parameter for each in shared)
        emptied.restore()
        for each in shared:
            each.parameter.data = self.parameters[each.piece].data
        weights.load(self._held, reader)
        return stages
