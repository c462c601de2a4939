"""The size and the cost of one step."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from megatron_rl.batching.planning import SequenceLengths
from megatron_rl.runtime.devices import Device
from megatron_rl.runtime.flops import Costs
from megatron_rl.runtime.memory import Footprint
from moe.routing import route_dtype

_ASSUMED_MFU = 0.15
_WRITTEN_BYTES_PER_SECOND = 5e8  # By one node.
_MOST_WRITING_NODES = 8  # Beyond these, the file system is taken to be the limit.
_BYTES_PER_TOKEN = 12  # Its id, its log-prob and the version of the weights.
_ID_BYTES = 4
_TOP_P_IDS = 64  # An allowance: under top-p most sets have a few ids, and a few have thousands.


@dataclass(frozen=True)
class Step:
    """A step whose prompts all have `prompt` tokens, and whose responses all have `response`."""

    footprint: Footprint
    device: Device
    prompt: int
    response: int

    def figures(self) -> dict[str, Any]:
        run_spec = self.footprint.run_spec
        config = run_spec.config
        responses = self._sampled_responses
        experts = run_spec.model.architecture.experts if run_spec.records_routes and not config.is_supervised else None
        route_bytes = len(experts.layers) * experts.top_k * route_dtype(experts).itemsize if experts else 0
        flops = config.algorithm.epochs * self._training_pass
        other_flops = self._other_flops()
        peak = self.footprint.ranks * self.device.teraflops * 1e12
        writing = min(config.cluster.nodes, _MOST_WRITING_NODES) * _WRITTEN_BYTES_PER_SECOND
        saving = self.footprint.checkpoint_bytes / writing
        return {
            "responses": responses,
            "prompt_tokens": self.prompt,
            "response_tokens": self.response,
            "sample_bytes": responses * self.response * _BYTES_PER_TOKEN,
            "route_bytes": responses * (self.prompt + self.response - 1) * route_bytes,
            "trained_tokens": self._trained_tokens,
            "training_flops": flops,
            "other_flops": other_flops,
            "training_seconds_at_peak": flops / peak if peak else None,
            # A stop signal waits for the step's passes and a checkpoint. The speeds are cautious guesses.
            "seconds_to_stop": (flops + other_flops) / peak / _ASSUMED_MFU + saving if peak else None,
        }

    def sampling_mask_bytes(self) -> int:
        """One copy of the sets of ids that top-k and top-p kept, and of their sizes."""
        run_spec = self.footprint.run_spec
        rollout = run_spec.config.rollout
        if not run_spec.config.needs_sampling_mask:
            return 0
        ids = min(rollout.top_k or _TOP_P_IDS, run_spec.model.architecture.vocab_size)
        if rollout.top_p < 1:
            ids = min(ids, _TOP_P_IDS)
        return self._sampled_responses * self.response * _ID_BYTES * (1 + ids)

    def teacher_state_bytes(self) -> int:
        """The last hidden states that the teachers leave in host memory, if the widest of them gets every row."""
        run_spec = self.footprint.run_spec
        width = max((each.architecture.hidden_size for each in run_spec.teachers.values()), default=0)
        # A pack takes a prompt once for all its responses, but a group may lie in as many packs as it has responses.
        fed_tokens = self._trained_tokens * (self.prompt + self.response - 1) / self.response
        return round(fed_tokens * width * run_spec.dtype.itemsize)

    @property
    def _group_size(self) -> int:
        config = self.footprint.run_spec.config
        if config.algorithm.trains_on_pairs:
            return 2
        return 1 if config.is_supervised else config.trained_group_size

    @property
    def _responses(self) -> int:
        config = self.footprint.run_spec.config
        return self._group_size * (config.sft.batch_size if config.is_supervised else config.rollout.prompts)

    @property
    def _sampled_responses(self) -> int:
        """A token budget may take more responses than `rollout.prompts` gives."""
        return max(self._responses, math.ceil(self._trained_tokens / self.response))

    @property
    def _trained_tokens(self) -> int:
        algorithm = self.footprint.run_spec.config.algorithm
        return (algorithm.token_budget or 0) * algorithm.mini_batches or self._responses * self.response

    @cached_property
    def _costs(self) -> Costs:
        run_spec = self.footprint.run_spec
        return Costs.of(run_spec.model.architecture, run_spec.frozen, run_spec.adapter)

    @property
    def _training_pass(self) -> float:
        return self._flops(self._costs, backward=True)

    def _flops(self, costs: Costs, backward: bool = False) -> float:
        """Of one pass over the step's trained tokens."""
        group = [SequenceLengths(0, self.prompt, self.response)] * self._group_size
        count = costs.training if backward else costs.forward
        one_group = count(group, self.footprint.run_spec.packing.share_prompts)
        return one_group * self._trained_tokens / (self._group_size * self.response)

    def _other_flops(self) -> float:
        """All the trainer's passes beside the policy's updates. A critic is taken to cost what the policy does."""
        run_spec = self.footprint.run_spec
        config = run_spec.config
        algorithm = config.algorithm
        auxiliary_updates = 0
        if algorithm.has_process_reward:
            auxiliary_updates = 1
        elif config.method.advantage == "gae":
            auxiliary_updates = algorithm.epochs
        forwards = (algorithm.mini_batches - 1) / algorithm.mini_batches  # The old policy's, after the first update.
        if config.trainer.recompute:
            forwards += algorithm.epochs + auxiliary_updates
        if algorithm.needs_reference:
            forwards += 1
        if algorithm.kl_coef and config.method.kl_in == "reward":  # The policy's log-probs enter the advantages.
            forwards += 1
        if auxiliary_updates:  # Its values or its process rewards.
            forwards += 1
        teacher = max((self._flops(Costs.of(each.architecture)) for each in run_spec.teachers.values()), default=0)
        return forwards * self._flops(self._costs) + auxiliary_updates * self._training_pass + teacher
