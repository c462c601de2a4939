"""Plain torch in place of the GPU kernels of SGLang's Qwen3-Next and Qwen3.5, so that tests can run the rest.

SGLang's own code still reads the config, loads the weights, splits the projections, routes and keeps the states.
"""

import os
import sys
from unittest import mock

import torch
import torch.nn.functional as F


def stand_in_for_delta_kernels():
    """Call it after `prepare_process`, and before SGLang's models are imported."""
    os.environ["SGLANG_MAMBA_CONV_DTYPE"] = "float32"
    torch.cuda.current_device = lambda: "cpu"
    sys.modules["sgl_kernel.mamba"] = sys.modules["sgl_kernel"]
    for name in ("fused_gdn_gating", "fused_sigmoid_gating_delta_rule_update", "fused_qk_gemma_rmsnorm"):
        setattr(torch.ops.sgl_kernel, f"{name}_cpu", mock.Mock(side_effect=NotImplementedError))
    for name in ("fused_qk_gemma_rmsnorm_with_gate", "fused_qkvzba_split_reshape_cat_contiguous"):
        setattr(torch.ops.sgl_kernel, f"{name}_cpu", mock.Mock(side_effect=NotImplementedError))
    torch.ops.sgl_kernel.fused_sigmoid_mul_cpu = lambda x, gate: x.mul_(gate.reshape(x.shape).sigmoid())
    from sglang.kernels.ops.attention.fla.fused_norm_gate import FusedRMSNormGated
    from sglang.kernels.ops.attention.fla.layernorm_gated import RMSNorm
    from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend

    FusedRMSNormGated.forward = RMSNorm.forward = _gated_norm
    GDNAttnBackend.forward_extend = GDNAttnBackend.forward_decode = _delta_net


def prefer_plain_paths():
    """Makes Qwen3.5 take the branches that SGLang has in plain torch. Call it once the models are imported."""
    if module := sys.modules.get("sglang.srt.models.qwen3_5"):
        module._is_cpu = False
        module._GDN_FUSED_QKVZBA_RATIOS = ()


def _gated_norm(norm, x, gate):
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps) * F.silu(gate)


def _delta_net(backend, layer, forward_batch, mixed_qkv, a, b, **_):
    """One token after another, from the formulas."""
    cache = backend.req_to_token_pool.mamba2_layer_cache(layer.layer_id)
    starts = backend.forward_metadata.query_start_loc.tolist()
    decays = (-layer.A_log.exp() * F.softplus(a + layer.dt_bias)).exp()
    repeats = layer.num_v_heads // layer.num_k_heads
    outputs = []
    for request, slot in enumerate(backend.forward_metadata.mamba_cache_indices.tolist()):
        recent, state = cache.conv[0][slot], cache.temporal[slot]
        for token in range(starts[request], starts[request + 1]):
            if forward_batch.positions[token] == 0:
                recent.zero_()
                state.zero_()
            window = torch.cat([recent, mixed_qkv[token, :, None]], 1)
            recent.copy_(window[:, 1:])
            q, k, v = F.silu((window * layer.conv_weights).sum(1)).split([layer.q_dim, layer.k_dim, layer.v_dim])
            q, k = (_unit(each.view(layer.num_k_heads, -1)).repeat_interleave(repeats, 0) for each in (q, k))
            state *= decays[token, :, None, None]
            error = v.view(layer.num_v_heads, -1) - torch.einsum("hvk,hk->hv", state, k)
            state += torch.einsum("h,hv,hk->hvk", b[token].sigmoid(), error, k)
            outputs.append(torch.einsum("hvk,hk->hv", state, q) * layer.head_k_dim**-0.5)
    return torch.stack(outputs)[None]


def _unit(heads):
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
