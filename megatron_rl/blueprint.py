"""Settles every `auto` and checks the config against the model. Driver and actors all work from the result."""

import math
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from megatron_rl.batching.planning import PackingRules, attention_pair_cost
from megatron_rl.config import Config
from megatron_rl.errors import ConfigError
from megatron_rl.freezing import frozen_parts
from megatron_rl.hardware import choose_dtype
from megatron_rl.layout import check_layout
from moe.folder import ModelFolder
from moe.weights import Part

_FP8_ROW_MULTIPLE = 128


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    config: Config
    model: ModelFolder
    dtype: torch.dtype
    use_te: bool
    distributed_optimizer: bool
    frozen: frozenset[Part]
    packing: PackingRules

    @property
    def expert_tensor_size(self) -> int:
        """Megatron lays out an expert grid for dense models too. There it simply follows `tp`."""
        return self.config.parallel.etp if self.model.architecture.experts else self.config.parallel.tp


def draw_blueprint(config: Config, model: ModelFolder, device: torch.device, ranks: int) -> Blueprint:
    parallel, router = config.parallel, config.router
    check_layout(parallel, model.architecture, ranks)
    if not model.architecture.experts and (set_keys := [key for key, value in router if value]):
        raise ConfigError(f"router.{set_keys[0]} has no effect: {model.source} is dense and has no routers")
    use_te = _use_transformer_engine(config, device)
    replicas = ranks // (parallel.tp * parallel.pp)
    shard_optimizer = parallel.distributed_optimizer
    return Blueprint(
        config=config,
        model=model,
        dtype=choose_dtype(config.model.dtype, device),
        use_te=use_te,
        distributed_optimizer=(replicas > 1 and config.optimizer.name == "adamw")
        if shard_optimizer == "auto"
        else shard_optimizer,
        frozen=frozen_parts(model.table, config.model.freeze, router.freeze),
        packing=_packing_rules(config, model, use_te, replicas // parallel.cp),
    )


def _use_transformer_engine(config: Config, device: torch.device) -> bool:
    obstacle = None
    if device.type != "cuda":
        obstacle = "a CUDA device, and none is visible"
    elif find_spec("transformer_engine") is None:
        obstacle = "Transformer Engine. In the checkout, run: pip install --no-build-isolation '.[te]'"
    if config.model.backend == "te" and obstacle:
        raise ConfigError(f"model.backend=te needs {obstacle}. model.backend=torch runs anywhere")
    use_te = config.model.backend != "torch" and not obstacle
    options = config.model.megatron
    if not use_te and (keys := options.needing_transformer_engine()):
        raise ConfigError(f"model.megatron.{keys[0]} needs model.backend=te")
    if options.gradient_accumulation_fusion and not has_apex_kernels(device):
        raise ConfigError("model.megatron.gradient_accumulation_fusion needs a CUDA device and NVIDIA's apex")
    return use_te


def has_apex_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("fused_weight_gradient_mlp_cuda") is not None


def _packing_rules(config: Config, model: ModelFolder, use_te: bool, ranks: int) -> PackingRules:
    parallel, share = config.parallel, config.trainer.share_prompts
    sequence_multiple = 2 * parallel.cp if parallel.cp > 1 else 1
    rows_per_rank = _FP8_ROW_MULTIPLE if config.model.megatron.fp8 else 1
    return PackingRules(
        token_cap=config.trainer.micro_batch_tokens,
        share_prompts=(not use_te and parallel.cp == 1) if share == "auto" else share,
        ranks=ranks,
        pack_count_multiple=parallel.pp if parallel.vpp > 1 else 1,
        sequence_multiple=sequence_multiple,
        pack_multiple=math.lcm(sequence_multiple, parallel.cp * parallel.tp * rows_per_rank),
        pair_cost=attention_pair_cost(model.architecture),
    )
