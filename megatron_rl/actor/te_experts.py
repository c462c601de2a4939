"""Transformer Engine's grouped experts, with SwiGLU and the router's gates in one kernel."""

from megatron.core.tensor_parallel import CheckpointWithoutOutput
from megatron.core.transformer.moe.experts import TEGroupedMLP
from torch import Tensor

from megatron_rl.actor.fused import swiglu


class SwiGLUExperts(TEGroupedMLP):
    """For experts without biases. Megatron's own pass multiplies by the gates apart, and in fp32."""

    def forward(self, rows: Tensor, tokens_per_expert: Tensor, gates: Tensor) -> tuple[Tensor, None]:
        counts = real_counts = tokens_per_expert.tolist()
        if self.config.fp8:  # FP8's products take each expert's rows in multiples.
            rows, counts = self.quantization_padding(rows, real_counts)
            gates = self.quantization_padding(gates[:, None], real_counts)[0][:, 0]
        gate_up, _ = self.linear_fc1(rows, counts)
        if self.activation_recompute:
            checkpoint = CheckpointWithoutOutput()
            output, _ = self.linear_fc2(checkpoint.checkpoint(swiglu, gate_up, gates), counts)
            checkpoint.discard_output_and_register_recompute(output)
        else:
            output, _ = self.linear_fc2(swiglu(gate_up, gates), counts)
        return self.quantization_unpadding(output, real_counts) if self.config.fp8 else output, None
