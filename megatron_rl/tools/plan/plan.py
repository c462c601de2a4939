"""What `megatron-rl plan` says of one run: as plain values, for the screen or for JSON."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import batched, product
from typing import Any

import torch

from megatron_rl.config import Config
from megatron_rl.config.model import ParallelConfig
from megatron_rl.config.stages import continues_adapter, plan_stages
from megatron_rl.data.pairs import read_pairs
from megatron_rl.data.readers import row_reader
from megatron_rl.runtime.activations import PackShape, key_rows_per_token
from megatron_rl.runtime.devices import Device
from megatron_rl.runtime.flops import Costs
from megatron_rl.runtime.hardware import Hardware
from megatron_rl.runtime.layout import trainer_ranks
from megatron_rl.runtime.memory import Footprint
from megatron_rl.runtime.run_spec import RunSpec, resolve_run_spec
from megatron_rl.runtime.stream_memory import sync_bytes
from megatron_rl.runtime.teachers import check_layouts
from megatron_rl.tools.plan.engine import EngineMemory, embedded_memory, server_memory
from megatron_rl.tools.plan.placement import idle_gpus, placement_problems
from megatron_rl.tools.plan.step import Step
from megatron_rl.trainer.engines import USUAL_PROMPT_TOKENS
from megatron_rl.utils.errors import ConfigError
from megatron_rl.workers.server_args import memory_fraction, server_args
from moe.errors import InputError
from moe.folder import ModelFolder
from moe.opening import open_model

_GIB = 2**30
_PROCESS_BYTES = 3 * _GIB  # CUDA's context, NCCL's buffers and the libraries' workspaces.
_FRAGMENTATION = 0.05
_HOST_PROCESS_BYTES = 4 * _GIB  # Python, torch and CUDA's libraries.
_PINNED_WASTE = 0.05  # An offloaded optimizer leaves the end of each pinned block unused.
_SAMPLE_COPIES = 3  # The driver's, the message to a rank, and the rank's packs.
_SGLANG_EXPERT_ID_BYTES = 4

type ModelOpener = Callable[[str], ModelFolder]


@dataclass(frozen=True)
class Plan:
    """One run on one kind of device. `mean_length` is a response's mean tokens, where the user gave it."""

    config: Config
    model: ModelFolder
    device: Device
    hardware: Hardware
    mean_length: int | None
    open_teacher: ModelOpener = open_model
    continues_adapter: bool = False
    """Whether this is a stage that trains the adapter of the stage before further."""

    def figures(self) -> dict[str, Any]:
        parallel = self.config.parallel
        figures: dict[str, Any] = {
            "parameters": self._costs.parameters,
            "active_parameters": self._costs.active_parameters,
        }
        try:
            figures["ranks"] = self.ranks
        except ConfigError as error:
            return figures | {"fits": False, "problems": [str(error)], "warnings": []}
        problems = self._layout_problems(parallel)
        memory = [] if problems else self._memory(parallel)
        host = self._host_memory() if memory and self.hardware.on_gpu else {}
        problems += [*self._engine_problems(), *self._memory_problems(memory)]
        if adapter := self._run_spec.adapter:
            figures["adapter_parameters"] = adapter.size
        figures |= {
            "layout": parallel.model_dump(include={"tp", "pp", "cp", "ep"}),
            "pack_tokens": self.pack_tokens,
            "bytes_by_pipeline_rank": memory,
            "host_bytes_a_node": host,
            "checkpoint_bytes": self.footprint.checkpoint_bytes,
            "fits": not problems,
            "problems": problems,
            "warnings": list(self._warnings()) if memory and self.hardware.on_gpu else [],
            "engine": asdict(self._engine) if self._engine else None,
            "step": self._step_figures,
            "layouts_that_fit": list(self._layouts()),
        }
        if self._starts_servers:
            figures["server_args"] = server_args(self._run_spec, self.device.gib)
        return figures

    def host_problems(self) -> Iterator[str]:
        limit = self.config.cluster.host_gib
        needed = sum(self._host_memory().values())
        if limit and needed > limit * _GIB:
            yield f"a node needs {needed / _GIB:.0f} GiB of host memory, and cluster.host_gib is {limit:g}"

    def tensor_bytes(self) -> list[int]:
        """The peak of the trainer's own tensors, for each pipeline rank."""
        return [sum(rank.peak().values()) for rank in self.footprint.of_ranks(self.config.parallel)]

    @cached_property
    def ranks(self) -> int:
        return trainer_ranks(self.config)

    @property
    def _starts_servers(self) -> bool:
        return self.config.rollout.starts_servers and self._engine is not None

    @cached_property
    def _costs(self) -> Costs:
        return Costs.of(self.model.architecture)

    @cached_property
    def _run_spec(self) -> RunSpec:
        """The run spec for a single rank, which resolves all that no layout changes."""
        megatron = self.config.model.megatron.model_copy(update={"moe_token_dispatcher_type": None})
        config = self.config.with_values("model", megatron=megatron).model_copy(update={"parallel": ParallelConfig()})
        return self.resolve(config, ranks=1)

    def resolve(self, config: Config, ranks: int) -> RunSpec:
        """The run spec of this plan's config, or of a variant of it."""
        if config.is_supervised and (self._holds_out_pairs or not config.data.eval):
            # No engine starts, and so the trainer never makes room for one.
            config = config.with_values("data", eval=[]).with_values("rollout", offload=False)
        return resolve_run_spec(config, self.model, self.hardware, ranks, self.open_teacher)

    @cached_property
    def _holds_out_pairs(self) -> bool | None:
        """Whether DPO's `data.eval` holds pairs, which the trainer scores itself. None if it cannot be read."""
        try:
            return row_reader(self.config, held_out=True) is read_pairs
        except ConfigError:
            raise
        except InputError:  # The data may lie on another machine.
            return None

    @cached_property
    def footprint(self) -> Footprint:
        config = self.config
        prompt, response = self.longest
        response = self.mean_length or response
        in_a_pack = (
            1
            if config.is_supervised
            else min(config.trained_group_size, max(1, (self.pack_tokens - prompt) // response))
        )
        key_rows = key_rows_per_token(self._run_spec, prompt, response, in_a_pack)
        pack = PackShape(self.pack_tokens, sum(self.longest), key_rows)
        return Footprint(self._run_spec, self.ranks, pack, self.continues_adapter)

    @property
    def pack_tokens(self) -> int:
        together = 2 if self.config.algorithm.trains_on_pairs else 1
        return max(self.config.trainer.micro_batch_tokens, together * sum(self.longest))

    @property
    def _device_bytes(self) -> float:
        return self.device.gib * _GIB

    @property
    def _server_bytes(self) -> float:
        """What a server takes of each of its GPUs for its weights and its KV cache."""
        return memory_fraction(self._run_spec, self.device.gib) * self._device_bytes

    @property
    def longest(self) -> tuple[int, int]:
        """The most tokens in a sample's prompt, and in its response."""
        config = self.config
        if config.is_supervised:
            return 1, (config.sft.max_tokens or self.model.architecture.max_positions) - 1
        return config.data.max_prompt_tokens or USUAL_PROMPT_TOKENS, config.rollout.max_new_tokens

    def _memory(self, parallel: ParallelConfig) -> list[dict[str, int]]:
        """The device memory of each pipeline rank, by use."""
        ranks = [rank.peak() for rank in self.footprint.of_ranks(parallel)]
        run_spec = self._run_spec
        engine = self._engine
        for number, rank in enumerate(ranks):
            if engine and self.config.rollout.engine == "embedded" and not number:
                rank["engine"] = engine.total_bytes
            elif engine and run_spec.engine_shares_gpus:
                rank["engine"] = _PROCESS_BYTES if run_spec.offload else round(self._server_bytes)
            if not number and self._has_reward_model_on_a_rank:
                rank["reward model"] = self._reward_model_bytes
            if self.hardware.on_gpu:
                rank["reserve"] = _PROCESS_BYTES + round(_FRAGMENTATION * sum(rank.values()))
        return [{part: size for part, size in rank.items() if size} for rank in ranks]

    @cached_property
    def _reward_model_bytes(self) -> int:
        """0 unless the driver runs a reward model."""
        settings = self.config.reward.model
        if settings.url or not settings.path:
            return 0
        from megatron_rl.rewards.local_classifier import memory_bytes

        return memory_bytes(settings)

    @property
    def _has_reward_model_on_a_rank(self) -> bool:
        """A GPU is taken to be the first rank's, unless it lies beyond those that the run uses."""
        index = self.config.reward.model.gpu_index
        if index is None:
            return not self.hardware.on_gpu
        return index < (self.config.cluster.gpus_per_node or 1)

    @cached_property
    def _engine(self) -> EngineMemory | None:
        """None if the run has no engine of its own."""
        config = self.config
        rollout = config.rollout
        if not self._run_spec.has_engine or rollout.engine == "replay" or rollout.urls:
            return None
        prompt = config.data.max_prompt_tokens or USUAL_PROMPT_TOKENS
        longest = prompt + max(rollout.max_new_tokens, config.evaluation.max_new_tokens or 0)
        if rollout.engine == "embedded":
            return embedded_memory(self.footprint, prompt, longest, self.hardware.on_gpu)
        return server_memory(self.footprint, self._server_bytes, longest)

    def _host_memory(self) -> dict[str, int]:
        """The host memory of the fullest GPU node, which is taken to have the driver too."""
        gpus = self.config.cluster.gpus_per_node
        stages = self.footprint.of_ranks(self.config.parallel)
        in_a_stage = self.ranks // len(stages)
        by_rank = [stage.host_bytes() for stage in stages for _ in range(in_a_stage)]
        ranks = min(self.ranks, gpus)
        processes = ranks + 1 + (gpus if self._starts_servers else 0)
        offloaded = max(sum(node) for node in batched(by_rank, ranks))
        if self.config.optimizer.offload:
            offloaded += round(_PINNED_WASTE * offloaded) + ranks * _GIB
        parts = {
            "offloaded tensors": offloaded,
            "samples": _SAMPLE_COPIES * (self._step_figures["sample_bytes"] + self._step_figures["route_bytes"]),
            "sampling masks": _SAMPLE_COPIES * self._step.sampling_mask_bytes(),
            "trainer's copy for deltas": self._delta_copy_bytes * math.ceil(ranks / in_a_stage) // len(stages),
            "teachers' hidden states": self._step.teacher_state_bytes() * min(ranks, in_a_stage) // in_a_stage,
            "servers' routes": self._route_cache_bytes(),
            "reward model": self._reward_model_bytes if self.config.reward.model.gpu_index is None else 0,
            "processes": processes * _HOST_PROCESS_BYTES,
        }
        if self._starts_servers and self._delta_copy_bytes:
            rollout = self.config.rollout
            copies = {"servers' copies for deltas": self._delta_copy_bytes * self._server_ranks_a_node // rollout.tp}
            if self.ranks % gpus:  # Servers take the GPUs that the trainer leaves on its last node.
                parts |= copies
            else:
                on_own_node = copies | {part: parts[part] for part in ("servers' routes", "processes")}
                parts = max(parts, on_own_node, key=lambda node: sum(node.values()))
        return {part: size for part, size in parts.items() if size}

    @cached_property
    def _delta_copy_bytes(self) -> int:
        """With `rollout.sync=delta`, the trainer and each server keep the model as it was last sent."""
        run_spec = self._run_spec
        return sync_bytes(run_spec) if run_spec.has_engine and run_spec.sync_transport == "delta" else 0

    @property
    def _server_ranks_a_node(self) -> int:
        return min(self.config.cluster.gpus_per_node, self.config.rollout.engines * self.config.rollout.tp)

    def _route_cache_bytes(self) -> int:
        """What a node's servers pin to record routes. Each rank has a row for every token that its KV cache holds."""
        rollout = self.config.rollout
        model = self.model.architecture
        if not (self._engine and model.experts and rollout.starts_servers and self._run_spec.records_routes):
            return 0
        ranks = self._server_ranks_a_node
        return ranks * self._engine.cache_tokens * model.layers * model.experts.top_k * _SGLANG_EXPERT_ID_BYTES

    def _engine_problems(self) -> Iterator[str]:
        rollout = self.config.rollout
        engine = self._engine
        if not (engine and rollout.starts_servers):
            return
        if self.hardware.on_gpu:
            yield from placement_problems(self.config, self.ranks)
        if not engine.sequences:
            remedy = "Raise rollout.tp, which may exceed a node's GPUs"
            yield f"an engine's cache has no room for one sequence of {engine.longest} tokens. {remedy}"

    def _memory_problems(self, memory: list[dict[str, int]]) -> Iterator[str]:
        if not memory:
            return
        needed = _fullest(memory)
        if needed > self._device_bytes:
            yield f"a rank needs {needed / _GIB:.1f} GiB, and has {self.device.gib:g}"
        if self._run_spec.offload and self.hardware.on_gpu and self._engine:
            needed = self._engine.weight_bytes + max(rank["weights"] for rank in memory)
            needed += self.footprint.weight_stream.peak(self.config.parallel) + 2 * _PROCESS_BYTES
            if needed > self._device_bytes:
                yield f"a weight sync needs {needed / _GIB:.1f} GiB for the trainer and the engine. Raise rollout.tp"
        if self.hardware.on_gpu:
            yield from self.host_problems()

    def _warnings(self) -> Iterator[str]:
        config = self.config
        step = self._step_figures
        updates = 1 if config.is_supervised else config.algorithm.mini_batches
        yield from idle_gpus(config, self.ranks, math.ceil(step["trained_tokens"] / step["response_tokens"] / updates))
        if self._holds_out_pairs is None:
            yield "data.eval cannot be read here, so this plan has an engine. Held-out pairs would need none"
        seconds = step["seconds_to_stop"]
        if seconds and seconds > config.slurm.save_seconds:
            yield (
                f"under Slurm, ending a step's updates and saving may take {seconds:.0f} s, which is more than "
                f"slurm.save_seconds={config.slurm.save_seconds}"
            )

    @cached_property
    def _step(self) -> Step:
        prompt, longest = self.longest
        return Step(self.footprint, self.device, prompt, min(self.mean_length or longest, longest))

    @cached_property
    def _step_figures(self) -> dict[str, Any]:
        return self._step.figures()

    def _layout_problems(self, parallel: ParallelConfig) -> list[str]:
        if self.config.trainer.share_prompts is True and parallel.cp > 1:
            return ["trainer.share_prompts=true does not work with parallel.cp"]
        teachers = list(self._run_spec.teachers.values())
        try:
            check_layouts(self.config.model_copy(update={"parallel": parallel}), self.model, teachers, self.ranks)
        except ConfigError as error:  # The lines of a teacher's refusal make one message.
            return [str(error)] if teachers else str(error).splitlines()
        return []

    def _layouts(self) -> Iterator[dict[str, int]]:
        """The layouts that fit, with the least split first. Tensor and context parallelism stay within a node."""
        sizes = [size for size in range(1, self.ranks + 1) if self.ranks % size == 0]
        in_node = [size for size in sizes if size <= self.config.cluster.gpus_per_node]
        grids = (grid for grid in product(in_node, sizes, in_node, sizes) if grid[0] * grid[2] in in_node)
        for tp, pp, cp, ep in sorted(grids, key=lambda grid: (math.prod(grid[:3]), grid[3], grid[1], grid[2])):
            sharded = self.config.parallel.distributed_optimizer
            parallel = ParallelConfig(tp=tp, pp=pp, cp=cp, ep=ep, distributed_optimizer=sharded)
            if not self._layout_problems(parallel):
                needed = _fullest(self._memory(parallel))
                if needed <= self._device_bytes:
                    yield {"tp": tp, "pp": pp, "cp": cp, "ep": ep, "bytes": needed}


def _fullest(memory: list[dict[str, int]]) -> int:
    """The bytes of the pipeline rank that needs the most."""
    return max(sum(rank.values()) for rank in memory)


def plans_of(
    config: Config,
    model: ModelFolder,
    device: Device,
    gpus: int | None = None,
    mean_length: int | None = None,
    open_teacher: ModelOpener = open_model,
) -> dict[str, Plan]:
    """A plan for each stage that trains, by its name. A config without stages has one, named `run`."""
    if device.name == "cpu":
        hardware = Hardware.of(torch.device("cpu"))
    else:
        hardware = replace(Hardware.assumed(on_gpu=True), name=device.name)

    def plan_of(run: Config, continues: bool = False) -> Plan:
        return Plan(_with_gpus(run, gpus), model, device, hardware, mean_length, open_teacher, continues)

    stages = plan_stages(config)
    if not stages:
        return {"run": plan_of(config)}
    return {
        each.stage.name: plan_of(each.config, continues_adapter(each, stages[:number]))
        for number, each in enumerate(stages)
        if not each.stage.selects
    }


def _with_gpus(config: Config, gpus: int | None) -> Config:
    """The config on a cluster of this many GPUs, in nodes of the configured size."""
    per_node = config.cluster.gpus_per_node or 1
    if gpus is None:
        return config.with_values("cluster", gpus_per_node=per_node)
    if gpus > per_node and gpus % per_node:
        raise ConfigError(f"--gpus {gpus} does not fill nodes of cluster.gpus_per_node={per_node}")
    config = config.with_values("cluster", nodes=math.ceil(gpus / per_node), gpus_per_node=min(gpus, per_node))
    return config.with_values("launcher", workers=1)
