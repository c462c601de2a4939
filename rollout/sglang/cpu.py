"""Patches that let the stock SGLang server run on a CPU, without its compiled kernels."""

import multiprocessing
import os
import sys
import types
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any, NoReturn
from unittest import mock

CPU_VARIABLE = "SGLANG_USE_CPU_ENGINE"
SPAWN_VARIABLE = "MEGATRON_RL_SERVER_SPAWNS"
"""If this is set, a CPU server spawns its processes as a GPU server does, instead of forking them."""
CPU_DEFAULTS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "disable_overlap_schedule": True,
    "disable_custom_all_reduce": True,
    "max_total_tokens": 16384,  # By default the KV cache takes most of the machine's memory.
}
# Off a GPU, these multiply their experts' output by routed_scaling_factor, so `_moe_forward` must not.
_SCALING_THEIR_OWN_GATES = ("DeepseekV2MoE", "Glm4MoeSparseMoeBlock", "Glm4MoeLiteSparseMoeBlock")
_CONTROLLER_WAIT_MS = 1000
_REPLICA_WAIT_MS = 30


def adapt_to_cpu() -> None:
    """Applies the patches. Call it in each of the server's processes, before SGLang is imported."""
    os.environ[CPU_VARIABLE] = "1"
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # Compiling needs a C++ toolchain, and minutes.
    # SGLang wants a NUMA node for each rank unless told the cores. Without its kernels it binds nothing anyway.
    os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join(["0"] * 64))
    # Tensor-parallel ranks would start NCCL on the CPU if they could load it.
    os.environ.setdefault("SGLANG_NCCL_SO_PATH", os.devnull)
    sys.modules["sgl_kernel"] = _KernelStubs("sgl_kernel")
    # SGLang spawns its processes for CUDA's sake. Each then imports SGLang again, which is most of the startup time.
    if sys.platform == "linux" and SPAWN_VARIABLE not in os.environ:
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda method, force=False: None

    import torch

    torch.cuda.synchronize = lambda device=None: None  # Releasing memory calls it in any CUDA build of torch.
    from sglang.kernels.ops.elementwise import elementwise
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers.attention import torch_native_backend
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS
    from sglang.srt.model_loader import loader
    from sglang.srt.models.deepseek_common import attention_backend_handler as latent

    # The buffer of recorded routes would be pinned through CUDA.
    ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **_: torch.empty(dims, dtype=dtype)
    # Experts return their output to attention replicas by a collective that only NCCL has. This one is an all-reduce.
    GroupCoordinator.reduce_scatterv = GroupCoordinator._deterministic_reduce_scatterv
    fused_moe_native.moe_forward_native = partial(_moe_forward, fused_moe_native.moe_forward_native)
    elementwise.fused_gate_sigmoid_mul_add = _add_gated_shared_expert
    loader._initialize_model = partial(_build_for_cpu, loader._initialize_model)
    backend = torch_native_backend.TorchNativeAttnBackend
    backend.forward_extend = partialmethod(_attend, torch_native_backend, backend.forward_extend)
    backend.forward_decode = partialmethod(_attend, torch_native_backend, backend.forward_decode)
    # The length of the sequences with which attention replicas pad their batches to one size.
    backend.get_cpu_graph_seq_len_fill_value = lambda backend: 1
    # torch_native reads keys only from the cache, which holds latent vectors. So it cannot prefill with whole heads.
    latent.AttentionBackendRegistry.register("torch_native", lambda *_: latent.AttnForwardMethod.MLA)
    # Latent attention asks for a CPU's own RoPE, which has only YaRN. The last argument is the device.
    get_rope_cpu = factory.get_rope_cpu
    factory.get_rope_cpu = lambda *args: get_rope_cpu(*args) if args[5] else factory.get_rope(*args[:-1])
    # DeepSeek's YaRN has a pass of its own in plain torch, which gives the wrong shape without rope_interleave.
    yarn = factory.DeepseekScalingRotaryEmbedding
    yarn.forward_native = factory.RotaryEmbedding.forward_native
    _stand_in_for_fp8_kernels()


def _stand_in_for_fp8_kernels() -> None:
    """SGLang's FP8 layers keep their weights and loaders, and multiply by dequantised copies.

    A GPU's kernels also quantise the activations, and these do not.
    """
    import torch
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
    from sglang.srt.layers.quantization import fp8
    from sglang.srt.layers.quantization.fp8_utils import block_quant_dequant

    def linear(method: Any, layer: Any, hidden: Any, bias: Any = None) -> Any:
        weight = block_quant_dequant(layer.weight, layer.weight_scale_inv, method.weight_block_size, hidden.dtype)
        return torch.nn.functional.linear(hidden, weight, bias)

    def experts(method: Any, layer: Any, dispatch_output: Any) -> Any:
        hidden = dispatch_output.hidden_states
        dequantized = partial(block_quant_dequant, block_size=method.weight_block_size, dtype=hidden.dtype)
        plain = types.SimpleNamespace(
            num_experts=layer.num_experts,
            w13_weight=dequantized(layer.w13_weight, layer.w13_weight_scale_inv),
            w2_weight=dequantized(layer.w2_weight, layer.w2_weight_scale_inv),
        )
        routing = dispatch_output.topk_output
        output = fused_moe_native.moe_forward_native(plain, hidden, routing, method.moe_runner_config)
        return StandardCombineInput(hidden_states=output)

    fp8.Fp8LinearMethod.apply = linear
    fp8.Fp8MoEMethod.apply = experts
    for method in (fp8.Fp8LinearMethod, fp8.Fp8MoEMethod):  # They would pack the weights for Intel's AMX.
        method.process_weights_after_loading_block_quant = lambda method, layer: None
    fp8.Fp8Config.get_supported_act_dtypes = lambda config: [torch.bfloat16, torch.float16, torch.float32]


def spare_idle_cores() -> None:
    """Keeps an idle server with attention replicas from spinning on cores that the trainer needs.

    Its controller polls without a pause. Its replicas sleep for a second at a time, and each must wake for any request.
    """
    from sglang.srt.managers import data_parallel_controller
    from sglang.srt.managers.scheduler_components.idle_sleeper import IdleSleeper

    receive = data_parallel_controller.sock_recv

    def wait_and_receive(socket: Any, **options: Any) -> Any:
        socket.poll(_CONTROLLER_WAIT_MS)
        return receive(socket, **options)

    data_parallel_controller.sock_recv = wait_and_receive
    IdleSleeper.maybe_sleep = lambda sleeper: sleeper.poller.poll(_REPLICA_WAIT_MS)


def _build_for_cpu(build: Callable[..., Any], model_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the function with which SGLang builds a model."""
    model = build(model_config, *args, **kwargs)
    for module in model.modules():
        if type(module).__name__ in _SCALING_THEIR_OWN_GATES:
            module.experts.moe_runner_config.routed_scaling_factor = None
        if type(module).__name__ == "GptOssAttention":  # Its sinks would be bf16, which is what the GPU kernels take.
            module.sinks.data = module.sinks.data.to(model_config.dtype)
    return model


def _attend(backend: Any, module: Any, native: Callable[..., Any], *args: Any, sinks: Any = None, **kwargs: Any) -> Any:
    """Wraps a pass of SGLang's plain-torch attention, which has neither soft caps nor sinks."""
    soft_cap = args[3].logit_cap
    if not soft_cap and sinks is None:
        return native(backend, *args, **kwargs)
    with mock.patch.object(module, "scaled_dot_product_attention", partial(_dot_product, soft_cap, sinks)):
        return native(backend, *args, **kwargs)


def _dot_product(soft_cap: float | None, sinks: Any, queries: Any, keys: Any, values: Any, **options: Any) -> Any:
    """torch's `scaled_dot_product_attention`, with a soft cap and sinks."""
    import torch

    repeats = queries.shape[1] // keys.shape[1]
    scores = queries.float() @ keys.float().repeat_interleave(repeats, 1).mT * options["scale"]
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    visible = torch.ones_like(scores, dtype=torch.bool).tril() if options["is_causal"] else options["attn_mask"]
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float()[:, None, None])
    return (scores - total).exp().to(values.dtype) @ values.repeat_interleave(repeats, 1)


def _add_gated_shared_expert(hidden: Any, gate_weight: Any, shared_output: Any, output: Any) -> None:
    output += (hidden @ gate_weight).sigmoid()[:, None] * shared_output


def _moe_forward(native: Callable[..., Any], layer: Any, hidden: Any, routing: Any, config: Any) -> Any:
    """Wraps SGLang's plain-torch MoE to do two things that its GPU kernels do.

    It scales the gates, and it skips the experts of other ranks, which are numbered -1. Those become expert 0 with a
    gate of 0. A row cannot name one expert twice, so each of a token's choices is computed as a row of its own.
    """
    gates, chosen, logits = routing
    gates = gates * (chosen >= 0) * (config.routed_scaling_factor or 1.0)
    one_per_row = (gates.reshape(-1, 1), chosen.clamp(min=0).reshape(-1, 1), logits)
    outputs = native(layer, hidden.repeat_interleave(chosen.shape[1], 0), one_per_row, config)
    return outputs.unflatten(0, chosen.shape).sum(1)


class _KernelStubs(types.ModuleType):
    """Stands in for `sgl_kernel`. Any kernel can be imported from it, and raises if it is called."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(f"this server setting needs SGLang's {name} kernel, which needs a GPU")

        return refuse
