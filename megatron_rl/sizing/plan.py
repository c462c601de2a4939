"""What `megatron-rl plan` says of one run: as plain values, for the screen or for JSON."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from megatron_rl.batching.planning import Header
from megatron_rl.blueprint import Blueprint, draw_blueprint
from megatron_rl.config import Config
from megatron_rl.config.model import ParallelConfig
from megatron_rl.errors import ConfigError
from megatron_rl.hardware import Hardware
from megatron_rl.launch.server_args import memory_share
from megatron_rl.launch.slurm import trainer_ranks
from megatron_rl.layout import check_layout
from megatron_rl.sizing.activations import key_rows_a_token
from megatron_rl.sizing.devices import Device
from megatron_rl.sizing.flops import TRAINING_PASSES, Costs
from megatron_rl.sizing.memory import Footprint
from moe.folder import ModelFolder
from moe.routing import route_dtype

_GIB = 2**30
_PROCESS_BYTES = 3 * _GIB  # CUDA's context, NCCL's buffers and the libraries' workspaces.
_FRAGMENTATION = 0.05
_USUAL_PROMPT_TOKENS = 512
_BYTES_A_TOKEN = 12  # Its id, its log-prob and the version of the weights.


@dataclass(frozen=True)
class Plan:
    config: Config
    model: ModelFolder
    device: Device
    hardware: Hardware
    mean_length: int | None

    def figures(self) -> dict[str, Any]:
        costs, parallel = Costs.of(self.model.architecture), self.config.parallel
        problems = [*self._layout_problems(parallel), *self._engine_problems()]
        memory = self._memory(parallel) if not any(self._layout_problems(parallel)) else []
        if (needed := max((sum(rank.values()) for rank in memory), default=0)) > self._room:
            problems.append(f"a rank needs {needed / _GIB:.1f} GiB, and has {self.device.gib:g}")
        return {
            "parameters": costs.parameters,
            "active_parameters": costs.active_parameters,
            "ranks": self._ranks,
            "layout": parallel.model_dump(include={"tp", "pp", "cp", "ep"}),
            "pack_tokens": self._footprint.pack_tokens,
            "bytes_by_pipeline_rank": memory,
            "fits": not problems,
            "problems": problems,
            "engine": self._engine(),
            "step": self._step(costs),
            "layouts_that_fit": list(self._layouts()),
        }

    @cached_property
    def _ranks(self) -> int:
        return trainer_ranks(self.config)

    @cached_property
    def _blueprint(self) -> Blueprint:
        """Of one rank alone. It settles what no layout changes."""
        megatron = self.config.model.megatron.model_copy(update={"moe_token_dispatcher_type": None})
        changes = {"parallel": ParallelConfig(), "model": self.config.model.model_copy(update={"megatron": megatron})}
        return draw_blueprint(self.config.model_copy(update=changes), self.model, self.hardware, 1)

    @cached_property
    def _footprint(self) -> Footprint:
        config, (prompt, response) = self.config, self._longest
        tokens, response = max(config.trainer.micro_batch_tokens, prompt + response), self.mean_length or response
        in_a_pack = 1 if config.is_supervised else min(config.trained_group_size, max(1, (tokens - prompt) // response))
        return Footprint(
            self._blueprint, self._ranks, tokens, key_rows_a_token(self._blueprint, prompt, response, in_a_pack)
        )

    @property
    def _room(self) -> float:
        return self.device.gib * _GIB

    @property
    def _longest(self) -> tuple[int, int]:
        """A sample's prompt and response."""
        config = self.config
        if config.is_supervised:
            return 1, (config.sft.max_tokens or self.model.architecture.max_positions) - 1
        return config.data.max_prompt_tokens or _USUAL_PROMPT_TOKENS, config.rollout.max_new_tokens

    def _memory(self, parallel: ParallelConfig) -> list[dict[str, int]]:
        ranks, blueprint, engine = self._footprint.of_ranks(parallel), self._blueprint, self._engine()
        for number, rank in enumerate(ranks):
            if engine and self.config.rollout.engine == "embedded" and not number:
                rank["engine"] = engine["weight_bytes"] + engine["cache_tokens"] * engine["cache_bytes_a_token"]
            elif engine and blueprint.engine_shares_gpus:
                rank["engine"] = _PROCESS_BYTES if blueprint.offload else round(self._engine_share * self._room)
            if self.hardware.on_gpu:
                rank["reserve"] = _PROCESS_BYTES + round(_FRAGMENTATION * sum(rank.values()))
        return [{part: size for part, size in rank.items() if size} for rank in ranks]

    @property
    def _engine_share(self) -> float:
        return memory_share(self._blueprint)

    def _engine(self) -> dict[str, int] | None:
        """Bytes are those of one of an engine's GPUs."""
        config, rollout, model = self.config, self.config.rollout, self.model.architecture
        if rollout.engine == "replay" or rollout.urls or (config.is_supervised and not config.data.eval):
            return None
        size = self._blueprint.dtype.itemsize
        weights = math.ceil(size * sum(stored.size for stored in self.model.table.values()) / rollout.tp)
        a_token = 2 * model.layers * max(1, model.kv_heads // rollout.tp) * model.head_dim * size
        prompt = config.data.max_prompt_tokens or _USUAL_PROMPT_TOKENS
        longest = prompt + max(rollout.max_new_tokens, config.evaluation.max_new_tokens or 0)
        if rollout.engine == "embedded":  # Its cache grows with its batch.
            rows = min(rollout.max_batch, rollout.prompts * rollout.group_size)
            tokens = rows * rollout.max_new_tokens + math.ceil(rows / rollout.group_size) * prompt
        else:
            tokens = max(0, int((self._engine_share * self._room - weights) / a_token))
        return {"weight_bytes": weights, "cache_bytes_a_token": a_token, "cache_tokens": tokens, "longest": longest}

    def _engine_problems(self) -> Iterator[str]:
        rollout, engine = self.config.rollout, self._engine()
        if not (engine and rollout.starts_servers):
            return
        if engine["cache_tokens"] < engine["longest"]:
            yield f"an engine's cache has no room for one sequence of {engine['longest']} tokens. Raise rollout.tp"
        if rollout.placement == "colocated" and rollout.engines * rollout.tp > self._ranks:
            yield f"{rollout.engines} engines with rollout.tp={rollout.tp} need more than {self._ranks} GPUs"

    def _step(self, costs: Costs) -> dict[str, Any]:
        config, algorithm, blueprint = self.config, self.config.algorithm, self._blueprint
        prompt, length = self._longest[0], min(self.mean_length or self._longest[1], self._longest[1])
        group = 1 if config.is_supervised else config.trained_group_size
        responses = config.sft.batch_size if config.is_supervised else config.rollout.prompts * group
        trained = (algorithm.token_budget or 0) * algorithm.mini_batches or responses * length
        responses = max(responses, math.ceil(trained / length))
        experts = self.model.architecture.experts if blueprint.records_routes and not config.is_supervised else None
        a_route = len(experts.layers) * experts.top_k * route_dtype(experts).itemsize if experts else 0
        one_group = costs.forward([Header(0, prompt, length)] * group, blueprint.packing.share_prompts)
        flops = TRAINING_PASSES * algorithm.epochs * one_group * trained / (group * length)
        at_peak = flops / (self._ranks * self.device.teraflops * 1e12) if self.device.teraflops else None
        return {
            "responses": responses,
            "prompt_tokens": prompt,
            "response_tokens": length,
            "sample_bytes": responses * length * _BYTES_A_TOKEN,
            "route_bytes": responses * (prompt + length - 1) * a_route,
            "trained_tokens": trained,
            "training_flops": flops,
            "training_seconds_at_peak": at_peak,
        }

    def _layout_problems(self, parallel: ParallelConfig) -> list[str]:
        if self.config.trainer.share_prompts is True and parallel.cp > 1:
            return ["trainer.share_prompts=true does not work with parallel.cp"]
        try:
            check_layout(self.config.model_copy(update={"parallel": parallel}), self.model.architecture, self._ranks)
        except ConfigError as error:
            return str(error).splitlines()
        return []

    def _layouts(self) -> Iterator[dict[str, int]]:
        """Those that split the least come first. Tensor and context parallelism stay within a node."""
        sizes = [size for size in range(1, self._ranks + 1) if self._ranks % size == 0]
        near = [size for size in sizes if size <= self.config.cluster.gpus_per_node]
        grids = (grid for grid in product(near, sizes, near, sizes) if grid[0] * grid[2] in near)
        for tp, pp, cp, ep in sorted(grids, key=lambda grid: (math.prod(grid[:3]), grid[3], grid[1], grid[2])):
            sharded = self.config.parallel.distributed_optimizer
            parallel = ParallelConfig(tp=tp, pp=pp, cp=cp, ep=ep, distributed_optimizer=sharded)
            if not self._layout_problems(parallel):
                needed = max(sum(rank.values()) for rank in self._memory(parallel))
                yield from [{"tp": tp, "pp": pp, "cp": cp, "ep": ep, "bytes": needed}] * (needed <= self._room)
