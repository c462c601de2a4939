"""Facts about SGLang's flags, for building its command line where it is not installed.

A test compares them with SGLang's parser.
"""

ALIASES = {
    "attention_context_parallel_size": "attn_cp_size",
    "attention_data_parallel_size": "attn_dp_size",
    "context_bucket": "cuda_graph_prefill_max_context",
    "data_parallel_size": "dp_size",
    "decode_context_parallel_size": "dcp_size",
    "enable_hicache": "enable_hierarchical_cache",
    "ep": "ep_size",
    "expert_parallel_size": "ep_size",
    "grpc_http_sidecar_port": "smg_http_sidecar_port",
    "hierarchical_sparse_attention_extra_config": "hisparse_config",
    "model": "model_path",
    "moe_data_parallel_size": "moe_dp_size",
    "nccl_init_addr": "dist_init_addr",
    "pipeline_parallel_size": "pp_size",
    "speculative_draft_model": "speculative_draft_model_path",
    "tensor_parallel_size": "tp_size",
}
"""Maps each alias of an argument to its main name."""

NEGATABLE = frozenset(
    {
        "dcp_replicate_q_proj",
        "dllm_fdfo",
        "enable_decoder_swa_bounded_replay",
        "enable_dsa_fused_indexer",
        "enable_fused_qk_norm_rope",
        "enable_tf32_matmul",
        "enable_tp_lm_head_all_to_all",
        "experts_shared_outer_loras",
        "lora_strict_loading",
        "mm_enable_dp_encoder",
        "ple_offload_embedding",
        "speculative_enable_w4a4_mxfp4_megamoe",
    }
)
"""Switches that `--no-NAME` turns off."""

_SWITCH_PREFIXES = ("enable_", "disable_", "no_")
_OTHER_SWITCHES = frozenset(
    {
        "abort_on_priority_when_disabled",
        "allow_auto_truncate",
        "checkpoint_engine_wait_weights_before_ready",
        "constrained_json_disable_any_whitespace",
        "debug_cuda_graph",
        "delete_ckpt_after_loading",
        "disaggregation_decode_enable_offload_kvcache",
        "disaggregation_decode_enable_radix_cache",
        "disaggregation_enable_kv_checksum",
        "encoder_only",
        "enforce_disable_flashinfer_allreduce_fusion",
        "enforce_shared_experts_fusion",
        "export_metrics_to_file",
        "flashinfer_mla_disable_ragged",
        "grpc_mode",
        "incremental_streaming_output",
        "is_embedding",
        "language_model_only",
        "language_only",
        "log_requests",
        "lora_use_virtual_experts",
        "mlx_enable_sampling",
        "pre_warm_nccl",
        "prefill_only_disable_kv_cache",
        "quantize_and_serve",
        "remote_instance_weight_loader_start_seed_via_transfer_engine",
        "return_input_ids",
        "return_output_ids",
        "schedule_low_priority_values_first",
        "show_time_cost",
        "skip_server_warmup",
        "skip_tokenizer_init",
        "sleep_on_idle",
        "smg_grpc_mode",
        "speculative_adaptive",
        "speculative_dspark_align_verify_tokens_to_graph_tier",
        "speculative_use_block_verification",
        "speculative_use_rejection_sampling",
        "stream_response_default_include_usage",
        "strip_thinking_cache",
        "triton_attention_reduce_in_fp32",
        "trust_mm_content_hashes",
        "trust_remote_code",
        "trust_request_chat_template",
        "use_ray",
        "weight_loader_disable_mmap",
        "weight_loader_drop_cache_after_load",
        "weight_loader_prefetch_checkpoints",
    }
)


def is_switch(key: str) -> bool:
    """Whether the argument takes no value."""
    return key.startswith(_SWITCH_PREFIXES) or key in NEGATABLE or key in _OTHER_SWITCHES
