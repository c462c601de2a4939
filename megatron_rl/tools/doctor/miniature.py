"""The self-test's model and config: a tiny random MoE in the user's parallel layout, backend and engine."""

import math
from pathlib import Path

from megatron_rl.config import Config, config_tree
from megatron_rl.config.rollout import SERVER_KEYS
from megatron_rl.config.text import Tree
from moe.scratch import write_random_model

_WIDTH_MULTIPLE = 128  # GPU kernels need each rank's slice of an expert to be a multiple of this.
_LAYER_COUNTS = ("recompute_num_layers", "num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16")


def miniature_settings(config: Config) -> Tree:
    """The settings that the self-test takes from the user's config.

    Servers in `rollout.urls` are not used, since they hold the user's model and not the tiny one.
    """
    tree = config_tree(config)
    model = {key: tree["model"][key] for key in ("dtype", "backend", "fp32_head", "megatron")}
    model["megatron"] |= {key: 1 for key in _LAYER_COUNTS if model["megatron"].get(key)}
    servers = {}
    if config.rollout.starts_servers:
        servers = {key: tree["rollout"][key] for key in ("engine", *SERVER_KEYS)}
        arguments = config.rollout.server_args.items()
        servers["server_args"] = {key: each for key, each in arguments if "context_length" not in key.replace("-", "_")}
    return {
        "model": model,
        "parallel": tree["parallel"] | {"stage_layers": None},
        "launcher": tree["launcher"],
        "data": {"train": "builtin:arithmetic"},
        "rollout": servers | {"max_batch": 16, "quantization": config.rollout.quantization},
        "router": {"fp32": config.router.fp32, "replay": "rollout" if config.router.replay == "rollout" else "none"},
        "optimizer": {"lr": 2e-3, "eps": 1e-6},
        "trainer": {key: tree["trainer"][key] for key in ("recompute", "share_prompts")} | {"micro_batch_tokens": 256},
    }


def write_miniature(config: Config, target: Path) -> None:
    """Writes a random MoE that is just large enough to be split as the trainer and the engine would split it."""
    parallel = config.parallel
    rollout = config.rollout
    heads = math.lcm(4, parallel.tp * parallel.cp, rollout.tp)
    chunks = parallel.pp * parallel.vpp
    min_layers = 3 if config.model.megatron.first_last_layers_bf16 else 2  # At least one layer must be in FP8.
    write_random_model(
        target,
        hidden_size=256,
        head_dim=64,
        num_attention_heads=2 * heads,
        num_key_value_heads=heads,
        num_hidden_layers=chunks * math.ceil(min_layers / chunks),
        num_experts=math.lcm(4, parallel.ep, rollout.ep),
        moe_intermediate_size=_WIDTH_MULTIPLE * math.lcm(parallel.etp, rollout.tp),
    )
