"""The environment variables of a server that a run starts."""

from rollout.sglang.arguments import Arguments


def settings_variables(arguments: Arguments) -> dict[str, str]:
    """The settings that SGLang takes as variables and not as arguments."""
    return {
        "HF_HUB_OFFLINE": "1",
        "SGLANG_MEMORY_SAVER_CUDA_GRAPH": str(int(arguments.fixed.get("enable_memory_saver", False))),
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
    }
