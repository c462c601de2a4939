"""Chooses the arguments of a run's SGLang servers, and checks them before the run starts."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from megatron_rl.config.rollout import RolloutConfig
from megatron_rl.runtime.devices import find_device, known_device
from megatron_rl.runtime.layout import planned_server_nodes
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.utils.errors import ConfigError
from megatron_rl.utils.extras import require
from moe.errors import InputError
from rollout.sglang.arguments import Arguments
from rollout.sglang.cpu import CPU_DEFAULTS
from rollout.sglang.fake_gpu import Gpu
from rollout.sglang.fp8 import kernel_defaults
from rollout.sglang.model import RANDOM_WEIGHTS, model_defaults, model_settings, replica_defaults, require_startable
from rollout.sglang.resolver import Resolution, ServerSpec, resolve

_log = logging.getLogger(__name__)
_CONTEXT_MARGIN = 8  # SGLang keeps the last few positions of its context for itself.
_DEFAULT_GPU_GIB = 79.2  # A GPU of unknown size is taken to have an H100's memory.
_OFFLOADED_TRAINER_GIB = 4.5  # 3 for its CUDA context and NCCL's buffers, and 1.5 for the tensors that stay.
_FRACTION_WITHOUT_OFFLOAD = 0.6  # The most that a server takes beside a trainer that stays loaded.
_MIN_FRACTION = 0.3
# SGLang's defaults by GPU size: (GiB below which they apply, prefill chunk in tokens, largest CUDA graph batch).
_SGLANG_SIZES = ((20, 2048, 8), (60, 4096, 160), (160, 8192, 512), (math.inf, 16384, 512))
_LOGIT_COPIES = 4  # Logits, probabilities, log-probs and the sampler's workspace, each in fp32.


def server_args(run_spec: RunSpec, gpu_gib: float | None = None) -> list[str]:
    """One server's command line on the GPU that `run_spec.hardware` names, without its address and API key."""
    arguments = _planned_arguments(run_spec, gpu_gib)
    if run_spec.config.rollout.engines > 1:  # All but the first start so.
        arguments = arguments.with_fixed(**RANDOM_WEIGHTS)
    try:
        return arguments.words()
    except InputError as error:
        raise ConfigError(f"rollout.server_args: {error}") from None


def _planned_arguments(run_spec: RunSpec, gpu_gib: float | None = None) -> Arguments:
    return server_arguments(run_spec, gpu_gib, planned_server_nodes(run_spec.config, run_spec.hardware.on_gpu))


def server_arguments(run_spec: RunSpec, gpu_gib: float | None = None, nodes: int = 1) -> Arguments:
    """One server's settings. `gpu_gib` is the memory of one GPU, by default that of the GPU in `run_spec.hardware`."""
    config = run_spec.config
    on_gpu = run_spec.hardware.on_gpu
    rollout = config.rollout
    require_startable(run_spec.model, on_gpu, rollout.tp, rollout.ep, rollout.dp)
    if run_spec.engine_dtype != run_spec.dtype:
        _warn_of_rounding()
    fixed = model_settings(run_spec.model, run_spec.precision) | {
        "dtype": str(run_spec.engine_dtype).removeprefix("torch."),
        "tp_size": rollout.tp,
        "ep_size": rollout.ep,
        "skip_tokenizer_init": True,
        "enable_memory_saver": run_spec.offload and on_gpu,
        "random_seed": config.trainer.seed,  # Each server gets a seed of its own when it starts.
    }
    defaults: dict[str, Any] = {
        "context_length": run_spec.model.architecture.max_positions + _CONTEXT_MARGIN,
        "max_running_requests": rollout.max_batch,
        "enable_return_routed_experts": run_spec.records_routes,
        "sleep_on_idle": True,  # Otherwise each of its ranks spins on a core while the trainer works.
        "log_level_http": "warning",
        "skip_server_warmup": True,  # The engine warms it up instead, with the run's own sampling settings.
        # SGLang exits if one batch takes longer than this, and a batch that compiles kernels can be slow.
        "watchdog_timeout": max(rollout.timeout_seconds, rollout.hang_seconds),
    }
    defaults |= model_defaults(run_spec.model, on_gpu)
    if run_spec.fp8_layout:
        fixed = run_spec.fp8_layout.settings(fixed)
    if nodes > 1:
        fixed["nnodes"] = nodes
    if rollout.dp > 1:
        fixed["attn_dp_size"] = rollout.dp
        defaults |= replica_defaults(run_spec.model, on_gpu)
    defaults = defaults | _gpu_defaults(run_spec, gpu_gib) if on_gpu else CPU_DEFAULTS | defaults
    return Arguments(fixed, defaults, rollout.server_args)


def _gpu_defaults(run_spec: RunSpec, gpu_gib: float | None) -> dict[str, Any]:
    config = run_spec.config
    defaults: dict[str, Any] = {}
    if config.rollout.dp > 1:
        # SGLang would reserve memory for graphs in which every replica has a whole server's batch.
        defaults["cuda_graph_max_bs_decode"] = _replica_batch(config.rollout)
    if not _user_fraction(run_spec) and run_spec.engine_shares_gpus:
        defaults["mem_fraction_static"] = _default_fraction(run_spec, gpu_gib)
    if run_spec.offload:
        defaults["cuda_graph_backend_prefill"] = "disabled"  # The default backend refuses the memory saver.
    if config.router.replay == "rollout":
        defaults["moe_runner_backend"] = "triton"  # On some GPUs SGLang would choose a kernel that records no routes.
    if run_spec.fp8_layout:
        device = find_device(run_spec.hardware.name)
        defaults |= kernel_defaults(device.capability if device else None)
    return defaults


def _replica_batch(rollout: RolloutConfig) -> int:
    return max(1, rollout.max_batch // rollout.dp)


def memory_fraction(run_spec: RunSpec, gpu_gib: float | None = None) -> float:
    """A server's `mem_fraction_static`: the fraction of each GPU's memory that holds its weights and its KV cache."""
    return _user_fraction(run_spec) or _default_fraction(run_spec, gpu_gib)


def check_server_args(run_spec: RunSpec, gpu: str) -> None:
    """Raises the error that a server would raise as it starts on this type of GPU, without needing such a GPU."""
    if not run_spec.config.rollout.starts_servers:
        return
    [resolution] = resolve_server_args([run_spec], gpu)
    if resolution.refusal:
        prefix = "rollout.server_args: " if run_spec.config.rollout.server_args else ""
        where = gpu if run_spec.hardware.on_gpu else "a CPU"
        raise ConfigError(f"{prefix}SGLang would not start on {where}: {resolution.refusal}")
    if resolution.unchecked:
        _log.warning("SGLang takes the arguments, but its start could not be checked here: %s", resolution.unchecked)


def resolve_server_args(run_specs: Sequence[RunSpec], gpu: str) -> list[Resolution]:
    """Asks SGLang to resolve each run's arguments. The runs are all for GPUs of type `gpu`, or all for CPUs."""
    on_gpu = run_specs[0].hardware.on_gpu
    require_sglang(on_gpu)
    fake_gpu = None
    if on_gpu:
        device = known_device(gpu)
        fake_gpu = Gpu(device.name, device.gib, device.capability)
        run_specs = [replace(each, hardware=replace(each.hardware, name=device.name)) for each in run_specs]
    return resolve([ServerSpec(_planned_arguments(each), each.model.config) for each in run_specs], fake_gpu)


def require_sglang(on_gpu: bool) -> None:
    require("sglang" if on_gpu else "sglang-cpu", "rollout.engine=sglang")


@cache
def _warn_of_rounding() -> None:
    _log.warning(
        "SGLang's GPU kernels do not compute in fp32, so its servers use bf16 while the trainer uses fp32. "
        "Small updates will show late in the reward. rollout.engine=embedded generates in fp32."
    )


def _user_fraction(run_spec: RunSpec) -> float | None:
    fraction = run_spec.config.rollout.server_number("mem_fraction_static")
    if fraction is not None and not 0 < fraction <= 1:  # SGLang would accept it, and run out of memory.
        raise ConfigError(f"rollout.server_args: mem_fraction_static should be above 0 and at most 1, not {fraction:g}")
    return fraction


def _default_fraction(run_spec: RunSpec, gpu_gib: float | None) -> float:
    """The fraction that SGLang would choose, minus room for a trainer that uses the same GPUs."""
    if not gpu_gib:
        device = find_device(run_spec.hardware.name)
        gpu_gib = device.gib if device else _DEFAULT_GPU_GIB
    reserve = _sglang_reserve_gib(run_spec, gpu_gib)
    if not run_spec.engine_shares_gpus:
        return round(1 - reserve / gpu_gib, 2)
    logits = _LOGIT_COPIES * 4 * run_spec.config.rollout.max_batch * run_spec.model.architecture.vocab_size
    reserve += logits / 2**30 + _OFFLOADED_TRAINER_GIB
    fraction = max(_MIN_FRACTION, math.floor(100 * (1 - reserve / gpu_gib)) / 100)
    return fraction if run_spec.offload else min(fraction, _FRACTION_WITHOUT_OFFLOAD)


def _sglang_reserve_gib(run_spec: RunSpec, gpu_gib: float) -> float:
    """The memory that SGLang would leave outside its static fraction, for activations, NCCL and CUDA graphs."""
    rollout = run_spec.config.rollout
    chunk, graph_batch = next((chunk, batch) for below, chunk, batch in _SGLANG_SIZES if gpu_gib < below)
    tokens = rollout.server_number("chunked_prefill_size") or chunk
    if tokens < 0:  # Prompts are not cut into chunks.
        tokens = rollout.server_number("max_prefill_tokens") or 16384
    default_batch = _replica_batch(rollout) if rollout.dp > 1 else min(graph_batch, rollout.max_batch)
    batch = rollout.server_number("cuda_graph_max_bs_decode") or default_batch
    mib = 512 + 1.5 * max(tokens, 2048) + 128 * rollout.tp + 2 * batch
    if rollout.dp > 1:
        mib += batch * rollout.dp * (4.5 if batch > 300 else 3)
    return max(mib / 1024, 10 if gpu_gib > 60 else 0)
