"""One rank's part of a teacher. It has the policy's layout, and runs on the policy's packs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from megatron_rl.actor import weights
from megatron_rl.actor.head import Head, at_targets
from megatron_rl.actor.micro_batch import MicroBatch, PackState
from megatron_rl.actor.model import build_stages
from megatron_rl.actor.offload import OffloadedTensors
from megatron_rl.actor.passes import PackRunner
from megatron_rl.actor.placement import Split
from megatron_rl.actor.teacher_kl import TeacherKL
from megatron_rl.checkpoints.files import find_damage
from megatron_rl.checkpoints.reader import open_weights
from megatron_rl.runtime.run_spec import RunSpec
from moe.architecture import NORM_HEAD_EPS, Architecture
from moe.reader import PartReader
from moe.weights import Part


class RankTeacher(PackRunner):
    """Its layers are on the GPU only for their pass, which leaves each pack's last hidden states in host memory.

    Its head then stays for the step's updates, and turns those states into logits a chunk at a time.
    """

    def __init__(self, run_spec: RunSpec, device: torch.device, policy_head: Head) -> None:
        super().__init__(run_spec, device, _hidden_states)
        model = run_spec.model
        # The ranks have verified a checkpoint between them, each a share, when the driver took its fingerprint.
        reader = open_weights(model, partial(find_damage, only_sizes=True))
        self._stages = [stage.requires_grad_(False).eval() for stage in build_stages(run_spec, device)]
        weights.load(weights.parameter_slices(self._stages, run_spec), reader)
        self._logits = replace(policy_head, model=model.architecture).logits
        self._head_weight = torch.empty(0, device=device)
        if self._stages[-1].post_process:
            rows = _head_rows(reader, model.architecture, policy_head.model.vocab_size)
            self._head_weight = rows.to(device, run_spec.dtype, copy=True)
        self._offloaded_layers = OffloadedTensors()
        self._offloaded_head = OffloadedTensors()
        self._offload_layers()
        self.offload_head()

    @torch.no_grad()
    def score(self, packs: Sequence[PackState]) -> None:
        """Run the layers over these packs, and give each the means to compute its KL."""
        if not packs:
            return
        self._offloaded_layers.restore()
        results = self._run(self._stages, packs, _keep_on_host)
        self._offload_layers()
        for state, hidden in results:
            state.teacher_kl = partial(self._kl, hidden)

    def offload_head(self) -> None:
        if self._device.type != "cpu":
            self._offloaded_head.offload([self._head_weight])

    def _offload_layers(self) -> None:
        if self._device.type != "cpu":
            self._offloaded_layers.offload(parameter for stage in self._stages for parameter in stage.parameters())

    def _kl(self, hidden_states: Tensor, batch: MicroBatch) -> TeacherKL:
        self._offloaded_head.restore()
        hidden = at_targets(hidden_states.to(self._device), batch).to(self._head_weight.dtype)
        return TeacherKL(lambda rows: self._logits(hidden[rows], self._head_weight), len(hidden), self._device)

    def _micro_batch(self, state: PackState, counts_load: bool = False) -> MicroBatch:
        batch = super()._micro_batch(state, counts_load)
        # A policy that pads its vocabulary further may sample an id that the teacher has no embedding for.
        batch.tokens.clamp_(max=self._run_spec.model.architecture.vocab_size - 1)
        return batch


def _hidden_states(*, hidden_states: Tensor, **_: Any) -> Tensor:
    """Megatron's `output_processor`."""
    return hidden_states


def _keep_on_host(batch: MicroBatch, hidden_states: Tensor) -> tuple[Tensor, tuple[PackState, Tensor]]:
    """Stands where the schedule expects a loss function."""
    return hidden_states.new_zeros(()), (batch.state, hidden_states.cpu())


def _head_rows(reader: PartReader, teacher: Architecture, policy_vocabulary: int) -> Tensor:
    """The teacher's output rows for the ids whose logits the policy computes on this rank.

    Two models with one tokenizer may pad their vocabularies differently, so Megatron would split them at other ids.
    """
    group = parallel_state.get_tensor_model_parallel_group()
    part = Part("embedding" if teacher.tied_head else "head")
    own = Split(group.rank(), group.size()).shard(policy_vocabulary)
    rows = reader.read(part, slice(min(own.start, teacher.vocab_size), min(own.stop, teacher.vocab_size)))
    if teacher.norm_head:
        return rows / (torch.linalg.vector_norm(reader.read(part), dim=0, dtype=torch.float32) + NORM_HEAD_EPS)
    return rows
