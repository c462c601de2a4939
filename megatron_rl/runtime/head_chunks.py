"""Whether the output head's softmax is fused, and so how many positions it takes at once."""

from megatron_rl.runtime.run_spec import RunSpec

_PLAIN_CHUNK_TOKENS = 512
# Each chunk reads the head's weight three times, and reads and writes its fp32 gradient. Large chunks spread that cost.
_FUSED_CHUNK_TOKENS = 4096
# The backward pass computes every chunk's logits again but the last one's, so a CPU takes 256 MiB of them at a time.
_CPU_CHUNK_LOGITS = 1 << 26


def has_fused_head(run_spec: RunSpec) -> bool:
    """A teacher's KL needs the logits in fp32, and so does a sampling mask that must apply after a soft cap."""
    masks_capped_logits = run_spec.config.needs_sampling_mask and run_spec.model.architecture.logit_soft_cap
    return run_spec.hardware.on_gpu and not (run_spec.teachers or masks_capped_logits)


def head_chunk_tokens(run_spec: RunSpec) -> int:
    setting = run_spec.config.trainer.head_chunk_tokens
    if setting != "auto":
        return setting
    if not run_spec.hardware.on_gpu:
        return max(_PLAIN_CHUNK_TOKENS, _CPU_CHUNK_LOGITS // run_spec.model.architecture.vocab_size)
    return _FUSED_CHUNK_TOKENS if has_fused_head(run_spec) else _PLAIN_CHUNK_TOKENS
