"""A rank's memory, by use. Weights, gradients and optimizer state are exact, and the rest are estimates."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from megatron_rl.config.model import ParallelConfig
from megatron_rl.runtime.activations import Activations, PackShape
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.runtime.shares import ModelValues, RankShare, ValueKind, Values, bytes_of
from megatron_rl.runtime.stream_memory import StreamMemory
from moe.architecture import Experts

BUCKET_BYTES = 256 << 20
"""The size of a bucket of the weight stream. A larger tensor goes alone."""
OFFLOAD_SLICE_VALUES = 1 << 25
"""With `optimizer.offload`, the values that are on the GPU at once."""
_FP32 = 4
_CUBLAS_BYTES = 160 << 20  # Transformer Engine's workspaces.
_UNGROUPED_CUBLAS_BYTES = 32 << 20  # It has none for grouped products until one runs.
_SMALL_TENSORS_FRACTION = 0.02  # Indices, rotary tables, the terms of the loss, and padding.


class _State(NamedTuple):
    """Bytes of one model in training."""

    weights: int = 0
    gradients: int = 0
    masters: int = 0
    moments: int = 0


@dataclass(frozen=True)
class Footprint:
    """A run's memory, under any layout of its ranks."""

    run_spec: RunSpec
    ranks: int
    pack: PackShape
    continues_adapter: bool = False
    """Whether this is a stage that trains the adapter of the stage before further."""

    def of_ranks(self, parallel: ParallelConfig) -> list["RankFootprint"]:
        """One footprint for each pipeline rank."""
        return [RankFootprint(self, parallel, rank) for rank in range(parallel.pp)]

    @cached_property
    def policy(self) -> ModelValues:
        return ModelValues(self.run_spec)

    @cached_property
    def teachers(self) -> list[ModelValues]:
        """Those that run on the trainer's ranks."""
        return [ModelValues(self.run_spec.for_teacher(each)) for each in self.run_spec.teachers.values()]

    @property
    def copies_adapter(self) -> bool:
        """Whether the reference model has a frozen copy of the adapter. Otherwise, with LoRA, it is the base alone."""
        adapter = self.run_spec.adapter
        algorithm = self.run_spec.config.algorithm
        if not (adapter and algorithm.needs_reference):
            return False
        is_reset = algorithm.reference_reset_steps or algorithm.reference_reset_kl
        return bool(adapter.source or self.continues_adapter or is_reset)

    @cached_property
    def weight_stream(self) -> StreamMemory:
        return StreamMemory(self.run_spec, BUCKET_BYTES)

    @property
    def checkpoint_bytes(self) -> int:
        """The tensors of a checkpoint, which is the same in every layout."""
        return RankFootprint(self, ParallelConfig(), 0).saved_bytes()


class RankFootprint:
    """The memory of one pipeline rank. A sharded optimizer's is the mean over replicas."""

    def __init__(self, run: Footprint, parallel: ParallelConfig, rank: int) -> None:
        run_spec = run.run_spec
        config = run_spec.config
        self._run = run
        self._run_spec = run_spec
        self._config = config
        self._model = run_spec.model.architecture
        self._parallel = parallel
        self._rank = rank
        share = RankShare(run.policy, parallel, rank)
        self._share = share
        evenly = parallel.model_copy(update={"stage_layers": None})
        self._teachers = [RankShare(each, evenly, rank) for each in run.teachers]
        self._actor = self._state(share.weights(with_head=True) + share.factors)
        self._auxiliary = self._state(self._auxiliary_values())
        self._reference = bytes_of(share.factors) if run.copies_adapter else 0
        if config.algorithm.needs_reference and not run_spec.adapter:
            self._reference = self._actor.weights

    def host_bytes(self) -> int:
        """What the rank keeps in host memory: teachers, an offloaded optimizer, and the rest while its engine runs."""
        size = sum(self._teacher_layers(each) + self._teacher_head(each) for each in self._teachers)
        if self._run_spec.offload or self._config.optimizer.offload:
            size += sum(state.masters + state.moments for state in (self._actor, self._auxiliary))
        if self._run_spec.offload:
            size += self._actor.weights + self._reference + self._auxiliary.weights
        return size

    def saved_bytes(self) -> int:
        """What a checkpoint holds of this rank's values. Those that train are saved in fp32, with any moments."""
        share = self._share
        policy = share.factors if self._run_spec.adapter else share.weights(with_head=True)
        if_trained = _FP32 * (3 if self._config.optimizer.name == "adamw" else 1)
        values = policy + self._auxiliary_values()
        return self._reference + sum(n * (if_trained if kind.trains else kind.itemsize) for kind, n in values.items())

    def peak(self) -> dict[str, int]:
        """The peak of the device's tensors, by use."""
        run_spec = self._run_spec
        sizes = self._awake()
        activations, head = map(round, self._activations_and_head())
        if run_spec.hardware.on_gpu and run_spec.offload and "critic" in sizes:
            # The critic's state returns to the GPU only for its own update, which has no output head.
            head = max(0, head - (sizes["critic"] - self._auxiliary.weights))
        sizes |= {"activations": activations, "output head": head}
        sizes["teachers"] = sum(map(self._teacher_head, self._teachers))
        if not run_spec.hardware.on_gpu:
            sizes["teachers"] += sum(map(self._teacher_layers, self._teachers))
            return sizes
        # Nothing else runs beside an update, so it counts only with what it needs beyond one.
        sizes["teachers"] += max(0, self._peak_with_teacher() - sum(sizes.values()))
        other = max(0, self._peak_between_passes() - sum(sizes.values())) + self._workspace_bytes()
        return sizes | {"other": other + round(_SMALL_TENSORS_FRACTION * (sum(sizes.values()) + other))}

    def _auxiliary_values(self) -> Values:
        """Those of the critic or of PRIME's reward model. With LoRA, either uses the policy's base."""
        share = self._share
        is_critic = self._config.method.advantage == "gae"
        if not (is_critic or self._config.algorithm.has_process_reward):
            return Counter()
        values = share.factors.copy() if self._run_spec.adapter else share.weights(with_head=not is_critic)
        if is_critic and share.is_last:
            value_head = ValueKind(is_split=False, in_expert=False, trains=True, itemsize=self._run_spec.dtype.itemsize)
            values[value_head] += self._model.hidden_size
        return values

    def _awake(self) -> dict[str, int]:
        """The tensors that last from pass to pass, while none of them is offloaded for an engine."""
        actor = self._actor
        auxiliary = self._auxiliary
        is_on_host = self._config.optimizer.offload
        name = "process reward model" if self._config.algorithm.has_process_reward else "critic"
        return {
            "weights": actor.weights,
            "gradients": actor.gradients,
            "optimizer": 0 if is_on_host else actor.masters + actor.moments,
            "reference": self._reference,
            name: auxiliary.weights + auxiliary.gradients if is_on_host else sum(auxiliary),
        }

    def _peak_between_passes(self) -> int:
        """The peak of a weight sync, and those of making and of stepping an offloaded optimizer."""
        awake = sum(self._awake().values())
        beside_stream = self._actor.weights if self._run_spec.offload else awake
        peaks = [beside_stream + self._run.weight_stream.peak(self._parallel)]
        if self._config.optimizer.offload:  # Megatron makes the master weights on the GPU, and they then move.
            built_later = 0 if self._auxiliary.weights else self._reference
            peaks.append(awake + max(self._actor.masters, self._auxiliary.masters) - built_later)
            peaks.append(awake + 3 * _FP32 * OFFLOAD_SLICE_VALUES)
        return max(peaks)

    def _workspace_bytes(self) -> int:
        run_spec = self._run_spec
        # A pipeline stage may have only dense layers, even in an MoE.
        with_experts = [
            share.run_spec
            for share in (self._share, *self._teachers)
            if any(isinstance(layer.mlp, Experts) for layer in share.layer_specs)
        ]
        if not run_spec.use_te:  # Megatron's routers still multiply with Transformer Engine, if it is installed.
            return _UNGROUPED_CUBLAS_BYTES if with_experts and run_spec.hardware.transformer_engine else 0
        is_grouped = any(each.groups_experts for each in with_experts)
        return _CUBLAS_BYTES if is_grouped else _UNGROUPED_CUBLAS_BYTES

    def _teacher_layers(self, teacher: RankShare) -> int:
        return bytes_of(teacher.weights(with_head=False))

    def _teacher_head(self, teacher: RankShare) -> int:
        """It is split at the ids at which the policy's is."""
        model = teacher.run_spec.model.architecture
        rows = min(model.vocab_size, math.ceil(self._model.vocab_size / self._parallel.tp))
        return rows * model.hidden_size * self._run_spec.dtype.itemsize if teacher.is_last else 0

    def _peak_with_teacher(self) -> int:
        """The peak while a teacher's layers are on the GPU: as they load, before the policy does, or in their pass."""
        peak = 0
        for teacher in self._teachers:
            pack = Activations(teacher.run_spec, self._parallel, self._run.pack, experts_train=False)
            in_pass = self._awake_for_advantages() + round(max(map(pack.without_gradients, teacher.layer_specs)))
            peak = max(peak, self._teacher_layers(teacher) + max(in_pass, self._teacher_head(teacher)))
        return peak

    def _awake_for_advantages(self) -> int:
        """What is on the GPU once a step's advantages are known, which is when the teachers run."""
        config = self._config
        awake = self._awake()
        if not (self._run_spec.offload and self._run_spec.trains_on_engine):
            return sum(awake.values())
        size = awake.get("process reward model", self._auxiliary.weights)
        if config.algorithm.needs_reference and (size or not config.algorithm.needs_reference_in_loss):
            return size + awake["weights"] + awake["optimizer"] + awake["reference"]
        return size + awake["weights"] if size and self._run_spec.adapter else size

    def _state(self, values: Values) -> _State:
        parallel = self._parallel
        is_adam = self._config.optimizer.name == "adamw"
        is_sharded = parallel.distributed_optimizer
        if is_sharded == "auto":
            is_sharded = self._run.ranks > parallel.tp * parallel.pp
        trained = {kind: count for kind, count in values.items() if kind.trains}
        optimized = 0.0
        with_masters = 0.0
        for kind, count in trained.items():
            in_replica = parallel.pp * (parallel.etp * parallel.ep if kind.in_expert else parallel.tp)
            own = count * in_replica / self._run.ranks if is_adam and is_sharded else count
            optimized += own
            if kind.itemsize < _FP32:
                with_masters += own
        hardware = self._run_spec.hardware
        moments = 0
        if is_adam:
            moments = 2
        elif hardware.transformer_engine or hardware.apex:
            moments = 1  # Megatron prefers these libraries' SGD, which makes its buffer even for a momentum of 0.
        gradients = _FP32 * sum(trained.values())
        return _State(bytes_of(values), gradients, round(_FP32 * with_masters), round(moments * _FP32 * optimized))

    def _activations_and_head(self) -> tuple[float, float]:
        parallel = self._parallel
        rank = self._rank
        share = self._share
        experts_train = any(kind.in_expert and kind.trains for kind in share.in_layers + share.factors)
        pack = Activations(self._run_spec, parallel, self._run.pack, experts_train)
        layers = list(zip(share.layer_specs, (each.total() for each in share.factors_by_layer), strict=True))
        saved = [pack.saved(spec, factors) for spec, factors in layers]
        scratch = [pack.scratch(spec, factors) for spec, factors in layers]
        kept, recomputed = self._kept_and_recomputed(saved, pack.hidden_states)
        # A stage keeps the packs whose gradients have yet to come back.
        waiting = parallel.pp - rank if parallel.vpp == 1 else parallel.pp + (parallel.pp - 1 - 2 * rank) / parallel.vpp
        in_layers = max(scratch)
        if recomputed:  # One layer may save the most, and another need the most scratch memory.
            in_layers = recomputed - max(saved) + max(map(sum, zip(saved, scratch, strict=True)))
        head = pack.head() if share.is_last else 0
        if not self._run_spec.hardware.on_gpu:
            return waiting * kept + in_layers, head
        kept += 2 * parallel.vpp * pack.hidden_states  # A stage's output, and that of its last norm or its gradient.
        if parallel.vpp > 1:  # Sends overlap the passes, so states and gradients are on their way in both directions.
            in_layers += 4 * pack.hidden_states
        if share.is_first:
            in_layers = max(in_layers, pack.embedding_gradient + 2 * parallel.tp * pack.hidden_states)
        if parallel.pp == 1 and self._model.tied_head:
            # The head's gradient waits for the embedding's, to which autograd adds it.
            in_layers = max(in_layers + pack.embedding_gradient, 3 * pack.embedding_gradient)
        # During a pass each matrix has two FP8 copies, by rows and by columns.
        fp8 = 2 * share.in_layers.total() if self._config.model.megatron.fp8 else 0
        # The head's scratch tensors are gone before the layers' are made.
        return waiting * kept + in_layers + fp8, max(0, head - in_layers)

    def _kept_and_recomputed(self, saved: list[float], inputs: float) -> tuple[float, float]:
        """What a pack's forward pass keeps of these layers, and the most that recomputation then makes at once."""
        options = self._config.model.megatron
        granularity = options.recompute_granularity
        count = options.recompute_num_layers or 1
        if granularity == "selective" or not (granularity or self._config.trainer.recompute):
            return sum(saved), 0
        if options.recompute_method == "block":  # Only a stage's first layers.
            count = min(len(saved), count * self._parallel.vpp)
            return count * inputs + sum(saved[count:]), max(saved) if count == len(saved) else 0
        return math.ceil(len(saved) / count) * inputs, min(count, len(saved)) * max(saved)
