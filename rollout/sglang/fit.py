"""Checks that running servers suit the run, and reads their limits."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moe.errors import InputError, ModelError
from moe.folder import ModelFolder, read_json
from rollout.sglang.client import Client
from rollout.sglang.fp8 import Fp8Layout
from rollout.sglang.fp8_corrections import FP8_FIELD
from rollout.sglang.overrides import launcher_fields
from rollout.sglang.replies import ServerLimits


def check_fit(
    client: Client,
    infos: Sequence[dict[str, Any]],
    model: ModelFolder,
    transport: str,
    needs_routes: bool,
    fp8: Fp8Layout | None = None,
) -> ServerLimits:
    """`infos` are the servers' answers to /server_info."""
    for server, each, served in zip(client.servers, infos, client.on_all("/model_info"), strict=True):
        if served["architectures"] != model.config["architectures"]:
            raise InputError(f"{server.url} serves {served['model_path']}, which is not shaped like {model.source}")
        overrides = json.loads(each["json_model_override_args"])
        _require_our_quantization(fp8, server.url, overrides, each)
        _require_our_model(model, server.url, served["model_path"], overrides)
        if transport != "disk" and each["dp_size"] * each["pp_size"] > 1:
            raise InputError(f"{server.url} has data or pipeline parallelism, which needs rollout.sync=disk")
        if server.replicas not in (1, each["attn_dp_size"]):
            raise InputError(
                f"rollout.dp is {server.replicas}, but {server.url} has attn_dp_size={each['attn_dp_size']}"
            )
        if needs_routes and not each["enable_return_routed_experts"]:
            raise InputError(f"router.replay=rollout needs {server.url} to run with --enable-return-routed-experts")
    # SGLang takes prompts below this length, and stops generating 4 tokens past it.
    bound = min(each["max_req_input_len"] for each in infos)
    routes = all(each["enable_return_routed_experts"] for each in infos)
    mask_tokens = min(each["sampling_mask_max_tokens"] for each in infos)
    return ServerLimits(
        model=model.architecture,
        prompt_tokens=bound - 1,
        total_tokens=bound + 4,
        routes=routes,
        mask_tokens=mask_tokens,
    )


def _require_our_quantization(fp8: Fp8Layout | None, url: str, overrides: dict[str, Any], info: dict[str, Any]) -> None:
    """SGLang casts whatever it is sent, so FP8 values in a bf16 server, or the reverse, would load without an error."""
    if fp8 is None:
        if overrides.get(FP8_FIELD):
            raise InputError(f"{url} was started with --fp8-rollouts, so it needs rollout.quantization=fp8")
    elif not overrides.get(FP8_FIELD):
        raise InputError(
            f"rollout.quantization=fp8 needs an FP8 server, and {url} is none. "
            "Start it with `python -m rollout.sglang.launcher --fp8-rollouts`"
        )
    elif overrides["quantization_config"] != fp8.quantization_config():
        raise InputError(
            f"{url} keeps other layers in FP8 than this run would send, since that depends on its layout. "
            f"Set rollout.tp={info['tp_size']} rollout.ep={info['ep_size']} rollout.dp={info['attn_dp_size']}"
        )


def _require_our_model(model: ModelFolder, url: str, served_path: str, overrides: dict[str, Any]) -> None:
    """Refuse a server that was started without our launcher, if it then cannot follow the trainer."""
    remedy = "Start it with `python -m rollout.sglang.launcher`"
    try:
        served = read_json(Path(served_path, "config.json"))
    except ModelError:  # It is a hub id, or a folder on another machine.
        served = model.config if served_path == model.source else {}
    sections = [served | overrides, (served.get("text_config") or {}) | overrides.get("text_config", {})]
    if any(section.get("quantization_config") for section in sections) and not overrides.get(FP8_FIELD):
        raise InputError(f"{url} serves quantised weights, which a weight sync cannot replace. {remedy}")
    if any(overrides.get(field) != value for field, value in launcher_fields(model).items()):
        raise InputError(f"{url} would compute {model.source} with other sliding windows or norms. {remedy}")
