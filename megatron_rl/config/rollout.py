"""The `rollout` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from megatron_rl.config.fields import (
    Count,
    Location,
    Natural,
    Positive,
    RankBatch,
    Section,
    TopK,
    Url,
    as_list,
    changed,
)

SERVER_KEYS = (
    *("placement", "engines", "tp", "ep", "urls", "sync", "offload", "server_args"),
    *("timeout_seconds", "hang_seconds", "max_restarts"),
)


class RolloutConfig(Section):
    """The keys from `placement` on are for SGLang. See docs/rollouts.md and docs/clusters.md#sglang."""

    engine: Literal["embedded", "sglang", "replay"] = "embedded"
    """`embedded` needs no server. `replay` trains on saved rollouts."""
    prompts: Count = 8
    """Prompts in a step. With a token budget, the least number; with `partial` too, it only sizes the pool."""
    group_size: Count = 8
    """Responses to each prompt."""
    max_new_tokens: Count = 256
    """The limit on a response's tokens."""
    temperature: Positive = 1.0
    """Applied by the engine and the trainer alike."""
    top_p: RankBatch = 1.0
    """Applied by the engine only, so it biases training and draws a warning."""
    top_k: TopK | None = None
    """Applied by the engine only, like `top_p`."""
    mode: Literal["sync", "partial", "async"] = "sync"
    """`partial` is C3PO++. `async` generates during training."""
    max_staleness: Natural = 4
    """In those two modes, the most steps between sampling a token and training on it."""
    pool_size: Count | None = None
    """With `partial`, the unfinished responses that the pool holds. Unset, `prompts` x `group_size`."""
    stop_token_ids: list[Natural] | None = None
    """Unset, the model's. `[]` never stops early."""
    max_batch: Count = 256
    """Responses that an engine generates at once."""
    replay_path: Location | None = None
    """For `replay`: a file that is every step's batch, or a folder with one file a step."""
    save: bool = False
    """Write each step's samples to `rollouts/`."""
    placement: Literal["colocated", "disaggregated"] = "colocated"
    """On the trainer's GPUs, or on GPUs of their own."""
    engines: Count = 1
    """Servers to start."""
    tp: Count = 1
    """Each server's GPUs."""
    ep: Count = 1
    """The ways that a server splits experts over them."""
    urls: Annotated[list[Url], BeforeValidator(as_list)] = []
    """Use these running servers instead."""
    sync: Literal["auto", "group", "ipc", "disk"] = "auto"
    """How weights reach the servers. `auto` is `ipc` on shared GPUs, else `group`."""
    offload: bool | Literal["auto"] = "auto"
    """Take turns in memory. `auto` does on shared GPUs."""
    server_args: dict[str, Any] = {}
    """More arguments for SGLang, by name."""
    timeout_seconds: Positive = 3600.0
    """The deadline of a server's start, of its warm-up, and of each request."""
    hang_seconds: Positive = 120.0
    """A server that answers no status request for this long is replaced."""
    max_restarts: Natural = 3
    """Server restarts allowed in one rollout, evaluation or sync, and for each server as the run starts."""

    @property
    def starts_servers(self) -> bool:
        return self.engine == "sglang" and not self.urls

    @property
    def staleness_bound(self) -> int:
        return 0 if self.mode == "sync" else self.max_staleness

    @property
    def runs_ahead(self) -> bool:
        return self.mode == "async" and self.max_staleness > 0

    def server_setting(self, name: str) -> Any:
        return {key.lstrip("-").replace("-", "_"): value for key, value in self.server_args.items()}.get(name)

    @model_validator(mode="after")
    def _mode_has_its_keys(self) -> Self:
        if self.mode == "sync" and self.max_staleness and changed(self, ["max_staleness"]):
            raise ValueError("rollout.max_staleness has no effect without rollout.mode=partial or async")
        if self.pool_size and self.mode != "partial":
            raise ValueError("rollout.pool_size has no effect without rollout.mode=partial")
        if self.pool_size and self.pool_size < self.group_size:
            raise ValueError(f"rollout.pool_size={self.pool_size} has no room for one group of {self.group_size}")
        if self.runs_ahead and self.offload is True:
            raise ValueError("rollout.mode=async generates during training, so it cannot have rollout.offload=true")
        return self

    @model_validator(mode="after")
    def _servers_make_sense(self) -> Self:
        if self.engine == "embedded" and (keys := changed(self, SERVER_KEYS)):
            raise ValueError(f"rollout.{keys[0]} has no effect without rollout.engine=sglang")
        if self.tp % self.ep:
            raise ValueError(f"rollout.ep={self.ep} divides an engine's ranks, so it must divide rollout.tp={self.tp}")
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
