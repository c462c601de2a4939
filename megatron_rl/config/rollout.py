"""The `rollout` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from megatron_rl.config.fields import (
    Count,
    Fraction,
    Location,
    Natural,
    OneOrList,
    Positive,
    Section,
    TopK,
    Url,
    require_defaults,
)
from megatron_rl.utils.errors import ConfigError

SERVER_KEYS = (
    *("placement", "engines", "tp", "ep", "dp", "urls", "sync", "offload", "server_args"),
    *("timeout_seconds", "hang_seconds", "max_restarts"),
)


class RolloutConfig(Section):
    """How responses are generated for training.

    The keys from `placement` on are for SGLang. See docs/rollouts.md and docs/clusters.md#sglang.
    """

    engine: Literal["embedded", "sglang", "replay"] = "embedded"
    """What generates the responses. `embedded` runs in the driver's process, `sglang` uses SGLang servers, and `replay`
    reads saved rollouts."""
    prompts: Count = 8
    """The number of prompts in a step. With a token budget it is the least number, and in `partial` mode with a budget
    it only sizes the rollout buffer."""
    group_size: Count = 8
    """The number of responses that are sampled for each prompt."""
    max_new_tokens: Count = 256
    """The most tokens in a response. A response that reaches this limit counts as truncated."""
    temperature: Positive = 1.0
    """The sampling temperature in training. The trainer computes its log-probs at the same temperature."""
    top_p: Fraction = 1.0
    """Top-p sampling in training. The trainer renormalises its log-probs over the tokens that the engine kept."""
    top_k: TopK | None = None
    """Top-k sampling in training. The trainer renormalises its log-probs over the tokens that the engine kept."""
    mode: Literal["sync", "partial", "async"] = "sync"
    """How generation and training alternate. `sync` waits for every response, `partial` is partial rollout (C3PO++),
    and `async` generates during training."""
    max_staleness: Natural = 4
    """In `partial` and `async` mode, the most steps between sampling a token and training on it."""
    pool_size: Count | None = None
    """In `partial` mode, the most unfinished responses in the rollout buffer. Unset, it is `rollout.prompts` x
    `rollout.group_size`."""
    stop_token_ids: list[Natural] | None = None
    """The token ids that end a response. Unset, they are the model's end tokens and its chat template's end of turn.
    With `[]` no token ends a response."""
    stop: OneOrList[Annotated[str, Field(min_length=1)]] = []
    """Strings that end a response, or a turn of an episode, in training and in evaluation, such as `</answer>`. The
    string stays in the response, which does not count as truncated."""
    max_batch: Count = 256
    """The most responses that one engine generates at once."""
    cuda_graphs: bool = True
    """On a GPU, the embedded engine decodes each token with one CUDA graph. With `false`, it launches each operation
    from Python, as it does on a CPU. See docs/embedded-engine.md."""
    quantization: Literal["fp8", "bf16"] | None = None
    """With `fp8`, the engine generates with block-scaled FP8 weights while training keeps `model.dtype`. The embedded
    engine only rounds its weights so. See docs/fp8.md. With `bf16`, the embedded engine keeps an fp32 model's matrices
    in bf16, which a CPU reads faster. See docs/embedded-engine.md."""
    replay_path: Location | None = None
    """The saved rollouts for `rollout.engine=replay`: a file that is every step's batch, or a folder with one file for
    each step."""
    save: bool = False
    """Write each step's samples to `rollouts/` in the run folder."""
    placement: Literal["colocated", "disaggregated"] = "colocated"
    """Whether the SGLang servers share the trainer's GPUs (`colocated`) or have GPUs of their own (`disaggregated`)."""
    engines: Count = 1
    """The number of SGLang servers to start."""
    tp: Count = 1
    """The tensor-parallel size of each SGLang server, which is its number of GPUs. A server may span nodes."""
    ep: Count = 1
    """The expert-parallel size of each SGLang server. It must divide `rollout.tp`."""
    dp: Count = 1
    """The number of attention replicas in each SGLang server, for data-parallel attention. It must divide
    `rollout.tp`."""
    urls: OneOrList[Url] = []
    """The URLs of running SGLang servers to use instead of starting any. The run overwrites their weights."""
    sync: Literal["auto", "group", "ipc", "disk", "delta"] = "auto"
    """How the weight sync reaches the servers: by CUDA IPC, by a process group or through the disk. `auto` is `ipc` on
    shared GPUs, and otherwise `group`. `delta` is `group` with only the changed values, for a slow link."""
    offload: bool | Literal["auto"] = "auto"
    """Free the engine's GPU memory during training, and the trainer's during generation. `auto` does so when they share
    GPUs."""
    server_args: dict[str, Any] = {}
    """More arguments for each SGLang server, by name, such as `{mem_fraction_static: 0.7}`."""
    timeout_seconds: Positive = 3600.0
    """The deadline of an SGLang server's start, of its warm-up, and of each request to it."""
    hang_seconds: Positive = 120.0
    """An SGLang server that answers no status request for this many seconds is restarted."""
    max_restarts: Natural = 3
    """How often in a row an SGLang server is restarted without completing a weight sync, and how often one rollout,
    evaluation or sync may stop for new servers."""

    @property
    def starts_servers(self) -> bool:
        return self.engine == "sglang" and not self.urls

    @property
    def staleness_bound(self) -> int:
        """The most steps between sampling a token and training on it, in this mode."""
        return 0 if self.mode == "sync" else self.max_staleness

    @property
    def runs_ahead(self) -> bool:
        """Whether the engine generates for later steps while the trainer updates."""
        return self.mode == "async" and self.max_staleness > 0

    def server_setting(self, name: str) -> Any:
        """The value in `server_args` of the argument `name`, which the user may have spelt with dashes."""
        return {key.lstrip("-").replace("-", "_"): value for key, value in self.server_args.items()}.get(name)

    def server_number(self, name: str) -> float | None:
        """The value in `server_args` of a numeric argument, or None if the user did not set it."""
        value = self.server_setting(name)
        try:
            return None if value is None else float(value)
        except (TypeError, ValueError):
            raise ConfigError(f"rollout.server_args: {name} should be a number, not {value!r}") from None

    @model_validator(mode="after")
    def _mode_has_its_keys(self) -> Self:
        if self.mode == "sync" and self.max_staleness:
            require_defaults(self, "rollout", ["max_staleness"], "without rollout.mode=partial or async")
        if self.pool_size and self.mode != "partial":
            raise ValueError("rollout.pool_size has no effect without rollout.mode=partial")
        if self.pool_size and self.pool_size < self.group_size:
            raise ValueError(f"rollout.pool_size={self.pool_size} has no room for one group of {self.group_size}")
        if self.runs_ahead and self.offload is True:
            raise ValueError("rollout.mode=async generates during training, so it cannot have rollout.offload=true")
        return self

    @model_validator(mode="after")
    def _servers_make_sense(self) -> Self:
        if self.engine == "embedded":
            require_defaults(self, "rollout", SERVER_KEYS, "without rollout.engine=sglang")
        if self.engine == "sglang":
            require_defaults(self, "rollout", ["cuda_graphs"], "with rollout.engine=sglang")
            if self.quantization == "bf16":
                raise ValueError(
                    "rollout.quantization=bf16 is for the embedded engine. On GPUs, SGLang has bf16 weights without it"
                )
        if self.tp % self.ep:
            raise ValueError(f"rollout.ep={self.ep} divides an engine's ranks, so it must divide rollout.tp={self.tp}")
        if self.tp % self.dp:
            raise ValueError(f"rollout.dp={self.dp} divides an engine's ranks, so it must divide rollout.tp={self.tp}")
        if self.urls and (self.server_args or self.engines not in (1, len(self.urls))):
            raise ValueError("rollout.server_args and rollout.engines have no effect on the servers in rollout.urls")
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("rollout.urls names a server twice")
        if (self.sync == "ipc" or self.offload is True) and (self.urls or self.placement != "colocated"):
            key = "sync=ipc" if self.sync == "ipc" else "offload=true"
            raise ValueError(f"rollout.{key} needs rollout.placement=colocated, and no rollout.urls")
        return self

    @model_validator(mode="after")
    def _replay_has_its_path(self) -> Self:
        if self.engine == "replay" and self.replay_path is None:
            raise ValueError("rollout.engine=replay needs rollout.replay_path")
        if self.engine != "replay" and self.replay_path is not None:
            raise ValueError("rollout.replay_path has no effect without rollout.engine=replay")
        return self
