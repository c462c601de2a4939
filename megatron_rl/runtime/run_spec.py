"""Resolves every `auto` and checks the config against the model. Driver and actors all work from the result."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Literal

import torch

from megatron_rl.batching.planning import PackingRules
from megatron_rl.config import Config
from megatron_rl.config.fields import changed
from megatron_rl.config.model import ModelConfig
from megatron_rl.config.rollout import RolloutConfig
from megatron_rl.config.trainer import RouterConfig
from megatron_rl.runtime.adapter import resolve_adapter
from megatron_rl.runtime.devices import find_device
from megatron_rl.runtime.flops import attention_pair_cost
from megatron_rl.runtime.freezing import frozen_parts
from megatron_rl.runtime.hardware import Hardware
from megatron_rl.runtime.sharing import least_saving
from megatron_rl.runtime.teachers import check_layouts, teacher_config
from megatron_rl.utils.errors import ConfigError
from megatron_rl.utils.extras import install_command
from moe.attention import Attention, TrainingKernel
from moe.folder import ModelFolder
from moe.fp8 import projections
from moe.gated_delta import GatedDeltaNet
from moe.grouped_query import GroupedQuery
from moe.lora import Adapter
from moe.opening import open_model
from moe.precision import Precision
from moe.weights import Part
from rollout.sglang.fp8 import Fp8Layout, require_fp8_gpu
from rollout.sglang.model import require_servable

_log = logging.getLogger(__name__)
_FP8_ROW_MULTIPLE = 128


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """A run's config and model, and what its `auto` settings come to on this hardware."""

    config: Config
    model: ModelFolder
    hardware: Hardware
    dtype: torch.dtype
    use_te: bool
    distributed_optimizer: bool
    frozen: frozenset[Part]
    """The parts of the model that have no gradient and no optimizer state. With an adapter, that is all of them."""
    packing: PackingRules
    adapter: Adapter | None = None
    """What trains in place of the model's own weights, with `model.lora`."""
    teachers: Mapping[int, ModelFolder] = field(default_factory=dict)
    """The teachers that run on the trainer's ranks, by their place in the config's list."""
    role: Literal["policy", "critic", "process_reward", "teacher"] = "policy"
    """Which of the run's models this describes. A rank derives the others' specs from the policy's."""
    is_branch: bool = False
    """Whether the model's files hold another run's master weights, which this run must take without rounding."""

    @property
    def is_critic(self) -> bool:
        """Whether the model has a value head in place of its own."""
        return self.role == "critic"

    @property
    def changing_parts(self) -> frozenset[Part]:
        """The parts whose values training changes, as an engine or an export gets them: with any adapter merged in."""
        if self.adapter:
            return frozenset(self.adapter.factors)
        return frozenset(self.model.architecture.part_shapes()) - self.frozen

    def for_teacher(self, teacher: ModelFolder) -> "RunSpec":
        config = teacher_config(self.config, teacher)
        return replace(self, config=config, model=teacher, adapter=None, teachers={}, role="teacher")

    @property
    def expert_size(self) -> int:
        """The expert-parallel size. Beside a dense policy, `parallel.ep` is for a teacher alone."""
        return self.config.parallel.ep if self.model.architecture.experts else 1

    @property
    def expert_tensor_size(self) -> int:
        """The expert-tensor-parallel size. Megatron needs one for dense models too, where it follows `tp`."""
        return self.config.parallel.etp if self.model.architecture.experts else self.config.parallel.tp

    @property
    def groups_experts(self) -> bool:
        """Whether a rank's experts run in one grouped product. With Transformer Engine they may run one by one."""
        settings = self.config.model
        if not self.use_te:
            return True
        if settings.megatron.moe_grouped_gemm is not None:
            return settings.megatron.moe_grouped_gemm
        # A grouped product trains all of its experts or none. With LoRA, it is always none.
        return bool(settings.lora or not settings.freeze)

    @property
    def training_kernel(self) -> TrainingKernel:
        """Transformer Engine's if it suits the model, unless its unfused backend would have to share prompts."""
        pads_copies = self.packing.share_prompts and _is_unfused(self.config, self.dtype)
        if self.use_te and self.model.architecture.suits_transformer_engine and not pads_copies:
            return "transformer_engine"
        return "gpu" if self.hardware.on_gpu else "cpu"

    def kernel_of(self, attention: Attention) -> TrainingKernel:
        """`training_kernel`, except that on a GPU in bf16 flash-linear-attention takes the gated delta nets."""
        can_fuse = self.hardware.fla and self.dtype == torch.bfloat16
        if can_fuse and isinstance(attention, GatedDeltaNet) and attention.suits_fla:
            return "fla"
        return self.training_kernel

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def engine_dtype(self) -> torch.dtype:
        """SGLang's GPU kernels do not compute in fp32, so its servers there round the weights that they are sent."""
        return torch.bfloat16 if self.hardware.on_gpu and self.config.rollout.starts_servers else self.dtype

    @cached_property
    def fp8_layout(self) -> Fp8Layout | None:
        """None unless SGLang's servers hold FP8 weights."""
        rollout = self.config.rollout
        if not (rollout.quantization == "fp8" and rollout.engine == "sglang"):
            return None
        return Fp8Layout(self.model, rollout.tp, rollout.ep, rollout.dp)

    @cached_property
    def quantized(self) -> frozenset[str]:
        """The names of the tensors that SGLang takes in FP8, or that the embedded engine rounds through FP8."""
        if self.fp8_layout:
            return self.fp8_layout.quantized
        return projections(self.model.table) if self.config.rollout.quantization == "fp8" else frozenset()

    @property
    def precision(self) -> Precision:
        return Precision(self.config.router.fp32, self.config.model.fp32_head)

    @property
    def trains_on_engine(self) -> bool:
        """Whether an engine generates the training samples. In SFT and in a replay, they come from files."""
        return not self.config.is_supervised and self.config.rollout.engine != "replay"

    @property
    def has_engine(self) -> bool:
        """Whether the run generates anything, for training or for evaluation."""
        return self.trains_on_engine or bool(self.config.data.eval)

    @property
    def records_routes(self) -> bool:
        """Whether the engine returns the experts that each token used."""
        wanted = self.model.architecture.experts is not None and self.config.router.compare_with_engine
        return wanted and not _prefills_whole(self.config.rollout)

    @property
    def engine_shares_gpus(self) -> bool:
        rollout = self.config.rollout
        return self.hardware.on_gpu and rollout.starts_servers and rollout.placement == "colocated"

    @property
    def offload(self) -> bool:
        """Whether the trainer and the engine each free the GPU's memory while the other runs."""
        setting = self.config.rollout.offload
        return self.engine_shares_gpus if setting == "auto" else setting and self.config.rollout.starts_servers

    @property
    def sync_transport(self) -> Literal["group", "ipc", "disk", "delta"]:
        setting = self.config.rollout.sync
        if setting != "auto":
            return setting
        return "ipc" if self.engine_shares_gpus else "group"


def resolve_run_spec(
    config: Config,
    model: ModelFolder,
    hardware: Hardware,
    ranks: int,
    open_teacher: Callable[[str], ModelFolder] = open_model,
) -> RunSpec:
    parallel = config.parallel
    use_te = _use_transformer_engine(config.model, hardware)
    teachers = {n: open_teacher(each.path) for n, each in enumerate(config.teacher) if each.path and not each.url}
    check_layouts(config, model, list(teachers.values()), ranks)
    _check_router_keys(config, model)
    _check_megatron_keys(config, model)
    if config.rollout.engine == "sglang":
        require_servable(model)
    replicas = ranks // (parallel.tp * parallel.pp)
    shard_optimizer = parallel.distributed_optimizer
    if shard_optimizer == "auto":
        shard_optimizer = replicas > 1 and config.optimizer.name == "adamw"
    dtype = hardware.dtype(config.model.dtype)
    run_spec = RunSpec(
        config=config,
        model=model,
        hardware=hardware,
        dtype=dtype,
        use_te=use_te,
        distributed_optimizer=shard_optimizer,
        frozen=_frozen(config, model),
        adapter=resolve_adapter(config, model),
        teachers=teachers,
        packing=_packing_rules(config, model, use_te, dtype, replicas // parallel.cp),
    )
    _check_quantization(run_spec)
    if run_spec.engine_shares_gpus and run_spec.sync_transport in ("group", "delta"):
        raise ConfigError(
            f"rollout.sync={run_spec.sync_transport} needs rollout.placement=disaggregated: "
            "NCCL takes one rank for each GPU"
        )
    if run_spec.offload and config.rollout.runs_ahead:
        raise ConfigError(
            "rollout.mode=async generates during training, so the engines cannot take turns with the trainer. "
            "Set rollout.placement=disaggregated, or rollout.offload=false if both fit on one GPU"
        )
    return run_spec


def _check_quantization(run_spec: RunSpec) -> None:
    """A GPU that is not known here, or that of the user's own server, is checked as the server starts."""
    if not (run_spec.fp8_layout and run_spec.has_engine):
        return
    rollout = run_spec.config.rollout
    run_spec.fp8_layout.require_servable()
    if rollout.starts_servers and (device := find_device(run_spec.hardware.name)):
        require_fp8_gpu(device.name, device.capability, rollout.server_setting)


def _frozen(config: Config, model: ModelFolder) -> frozenset[Part]:
    if config.model.lora:
        return frozenset(model.architecture.part_shapes())
    return frozen_parts(model, config.model.freeze, config.router)


def _prefills_whole(rollout: RolloutConfig) -> bool:
    """Whether SGLang prefills without chunks. It sizes its buffer of routes by the chunk, so it would overrun it."""
    chunk = rollout.server_setting("chunked_prefill_size")
    return rollout.starts_servers and str(chunk).startswith(("-", "0"))


def _check_router_keys(config: Config, model: ModelFolder) -> None:
    router = config.router
    experts = model.architecture.experts
    keys = changed(router, RouterConfig.model_fields)
    if keys and not experts:
        key = f"router.{keys[0]}"
        default = str(RouterConfig.model_fields[keys[0]].default).lower()
        raise ConfigError(f"{key} has no effect: {model.source} is dense and has no routers. Set {key}={default}")
    if router.replay == "rollout" and _prefills_whole(config.rollout):
        raise ConfigError("router.replay=rollout needs a positive rollout.server_args.chunked_prefill_size")
    if experts and router.bias_update_rate and not experts.selection_bias:
        raise ConfigError(f"router.bias_update_rate has no effect: the routers of {model.source} have no expert bias")


def _check_megatron_keys(config: Config, model: ModelFolder) -> None:
    options = config.model.megatron
    architecture = model.architecture
    for key in ("attention_backend", "cp_comm_type"):
        if getattr(options, key) and not architecture.suits_transformer_engine:
            _warn_of_unused_key(key, model.source)
    has_core_attention = any(isinstance(spec.attention, GroupedQuery) for spec in architecture.layer_specs)
    if "core_attn" in (options.recompute_modules or []) and not has_core_attention:
        raise ConfigError(
            f"model.megatron.recompute_modules=core_attn has no effect: the attention of {model.source} is not "
            "Megatron's own module. trainer.recompute=true recomputes it"
        )
    if options.bias_activation_fusion and not all(spec.mlp.activation.is_swiglu for spec in architecture.layer_specs):
        raise ConfigError(
            f"model.megatron.bias_activation_fusion fuses SwiGLU, and {model.source} has another activation. "
            "Set model.megatron.bias_activation_fusion=null"
        )


@cache
def _warn_of_unused_key(key: str, source: str) -> None:
    """This is no error, because released configs may set these keys for a model with wide heads."""
    _log.warning("model.megatron.%s has no effect: %s does not use Transformer Engine's attention kernels", key, source)


def _use_transformer_engine(settings: ModelConfig, hardware: Hardware) -> bool:
    obstacle = None
    if not hardware.on_gpu:
        obstacle = "a CUDA device, and none is visible. "
    elif not hardware.transformer_engine:
        obstacle = f"Transformer Engine. See docs/install.md, and run: {install_command('te')}\n"
    if settings.backend == "te" and obstacle:
        raise ConfigError(f"model.backend=te needs {obstacle}model.backend=torch runs anywhere")
    use_te = settings.backend != "torch" and not obstacle
    keys = settings.megatron.needing_transformer_engine()
    if keys and not use_te:
        raise ConfigError(f"model.megatron.{keys[0]} needs model.backend=te")
    if settings.megatron.gradient_accumulation_fusion and not hardware.apex:
        raise ConfigError("model.megatron.gradient_accumulation_fusion needs a CUDA device and NVIDIA's apex")
    return use_te


def _is_unfused(config: Config, dtype: torch.dtype) -> bool:
    """Whether Transformer Engine must pad each of a pack's sequences to the longest, and write out its scores."""
    return dtype == torch.float32 or config.model.megatron.attention_backend == "unfused"


def _least_saving(config: Config, model: ModelFolder, use_te: bool, dtype: torch.dtype) -> float:
    """`trainer.share_prompts` as `PackingRules.least_saving`, which is infinite where nothing is shared."""
    if config.trainer.share_prompts != "auto":
        return 0.0 if config.trainer.share_prompts else math.inf
    te_attention = use_te and model.architecture.suits_transformer_engine
    if te_attention and _is_unfused(config, dtype):
        return math.inf
    return least_saving(model.architecture, config.parallel.cp, te_attention)


def _packing_rules(config: Config, model: ModelFolder, use_te: bool, dtype: torch.dtype, ranks: int) -> PackingRules:
    parallel = config.parallel
    saving = _least_saving(config, model, use_te, dtype)
    sequence_multiple = 2 * parallel.cp if parallel.cp > 1 else 1
    rows_per_rank = _FP8_ROW_MULTIPLE if config.model.megatron.fp8 else 1
    return PackingRules(
        token_cap=config.trainer.micro_batch_tokens,
        share_prompts=math.isfinite(saving),
        least_saving=saving,
        ranks=ranks,
        pack_count_multiple=parallel.pp if parallel.vpp > 1 else 1,
        sequence_multiple=sequence_multiple,
        pack_multiple=math.lcm(sequence_multiple, parallel.cp * parallel.tp * rows_per_rank),
        pair_cost=attention_pair_cost(model.architecture),
    )
