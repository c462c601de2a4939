"""Decides whether a config may go on with the run in its folder, and from where."""

import logging
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from megatron_rl.checkpoints.adapter import has_adapter
from megatron_rl.checkpoints.reader import open_weights
from megatron_rl.checkpoints.state import DamagedError
from megatron_rl.checkpoints.store import Checkpoint, open_for_loading
from megatron_rl.config import Config, config_tree, load_config
from megatron_rl.config.messages import describe
from megatron_rl.config.rollout import SERVER_KEYS
from megatron_rl.config.text import leaves
from megatron_rl.tracking.run_folder import CHOOSE_ANOTHER, RunFolder
from megatron_rl.trainer.branch import require_own_folder
from megatron_rl.trainer.starting_adapter import require_adapter_elsewhere
from megatron_rl.utils.errors import ConfigError
from megatron_rl.workers.group import WorkerGroup
from moe.errors import first_few
from moe.opening import open_model

_log = logging.getLogger(__name__)

# The optimizer's state, the order of the prompts or the responses in the buffer depend on these.
_FIXED = (
    *("model.upcycle", "model.freeze", "router.freeze", "router.compare_with_engine", "optimizer.name"),
    *("algorithm.name", "environment.name", "sft.batch_size", "trainer.seed", "data.shuffle", "data.chat_template"),
    *("rollout.mode", "rollout.group_size", "rollout.replay_path", "data.chat_template_kwargs"),
    *("environment.tools", "environment.agent", "model.lora.rank", "model.lora.alpha", "model.lora.targets"),
)
_MAY_ONLY_GROW = ("rollout.max_staleness",)
# A response is sampled under one set of these from its first token to its last.
_SAMPLING = (
    *("rollout.temperature", "rollout.top_p", "rollout.top_k", "rollout.stop_token_ids", "rollout.stop"),
    "environment.options",
)
# These may change, as long as the files that they lead to have the same content.
_BY_CONTENT = {
    "model.path": ("model.path", "model.revision"),
    "model.lora.path": ("model.lora.path",),
    "data.train": (
        *("data.train", "data.prompt_field", "data.answer_field", "data.system_prompt", "data.instruction"),
        *("data.max_prompt_tokens", "data.choices_field", "data.tests_field", "data.drop_system", "data.skip_bad_rows"),
        *("data.response_field", "sft.max_tokens", "data.prefill", "data.continue_final_message"),
        *("data.keep_totals_and_headers", "data.chosen_field", "data.rejected_field"),
    ),
}
_NO_EFFECT_ON_RESULT = (
    *("parallel", "launcher", "cluster", "slurm", "report", "tensorboard", "wandb"),
    *("trainer.output_dir", "trainer.threads"),
    *("trainer.save_every", "trainer.save_minutes", "trainer.keep_checkpoints", "trainer.keep_best"),
    *("trainer.peak_teraflops", "trainer.profile_steps", "trainer.profile_ranks"),
    *("trainer.timeout_seconds", "trainer.micro_batch_tokens", "trainer.head_chunk_tokens", "trainer.recompute"),
    *("optimizer.offload", "environment.workers", "environment.concurrency"),
    *(f"rollout.{key}" for key in (*SERVER_KEYS, "max_batch", "cuda_graphs")),
    *("teacher.url", "teacher.concurrency", "teacher.retries", "teacher.timeout_seconds"),
    *("reward.workers", "reward.concurrency", "reward.threads"),
    *("evaluation.checkpoint", "sft.keep_epochs", "data.may_change"),
)

type _Fingerprints = Mapping[str, str]
type _Changes = dict[str, tuple[Any, Any]]


def with_earlier_reading(config: Config) -> Config:
    """A run that began with plain rows keeps them. So does one from before that key, when all rows were read so."""
    folder = RunFolder(config)
    earlier = folder.earlier_config()
    has_trained = folder.records.last_step() or any(folder.checkpoints.steps())
    if not (earlier and has_trained) or config.data.plain_rows or config.data.may_change:
        return config
    if "plain_rows" in earlier.data.model_fields_set and not earlier.data.plain_rows:
        return config
    _log.info(
        "This run began without reading its rows' tools, calls, masks, checkers or limits, and goes on so. "
        "To read them from now on, add data.may_change=true"
    )
    return config.with_values("data", plain_rows=True)


def is_finished(folder: RunFolder, config: Config) -> bool:
    """Whether the folder holds this run, finished. A config that cannot go on with the run there is refused."""
    require_own_folder(config)
    require_adapter_elsewhere(config, folder)
    earlier = folder.earlier_config()
    done = folder.records.last_step()
    if earlier is None:
        return False
    if earlier.stages and any(folder.path.glob("stages/*")):
        raise _refusal(folder, "it has stages")
    if epochs := config.sft.epochs:  # Its steps follow from the data, which has not been read.
        config = config.with_values("trainer", steps=earlier.trainer.steps * epochs // (earlier.sft.epochs or epochs))
        if not earlier.sft.epochs:
            config = config.with_values("trainer", steps=done + 1)
    changes = _changes(earlier, config)
    if folder.final_model.is_dir() and config.trainer.steps <= done:
        others = changed_keys(earlier, config)
        if "model.path" in others and _is_moved_base(folder, config):
            others = [key for key in others if key not in _BY_CONTENT["model.path"]]
        if others:
            raise _refusal(folder, f"it has finished {done} steps, with {_describe(changes, others)}")
        return True
    no_checkpoint = not folder.checkpoints.steps()
    if no_checkpoint:
        if folder.final_model.is_dir():
            raise _refusal(folder, "it has finished, and has no checkpoint to go on from")
        if model := next(folder.path.glob("hf-step-*"), None):
            raise _refusal(folder, f"it has no checkpoint. A new run can start from model.path={model}")
        if any(folder.checkpoints.folder.glob("*.damaged-*")):
            raise _refusal(folder, "all its checkpoints are damaged")
    if done:
        _require_resumable(folder, changes, by_path=no_checkpoint)
    return False


def find_checkpoint(
    folder: RunFolder, config: Config, fingerprints: _Fingerprints, workers: WorkerGroup, verify_first: bool
) -> Checkpoint | None:
    """The newest whole checkpoint, if this config may resume it. The folder is changed only if so.

    Without `verify_first`, the newest one's tensors are left to be verified as they are loaded, if all else is whole.
    """
    store = folder.checkpoints
    steps = store.steps()
    checkpoint = None
    if steps and not verify_first:
        with suppress(DamagedError):
            checkpoint = open_for_loading(store.path(steps[0]))
    checkpoint = checkpoint or store.first_intact(steps, workers.find_damage)
    if checkpoint is None:
        if steps:
            raise _refusal(folder, "all its checkpoints are damaged", can_branch=False)
        return None
    step = checkpoint.header.step
    changes = _changes(_saved_config(checkpoint), config)
    try:
        _require_resumable(folder, changes, by_path=False)
        _require_same_inputs(folder, changes, checkpoint.header.fingerprints, fingerprints, config.data.may_change)
    except ConfigError:
        if steps != [0] or folder.records.last_step():
            raise
        store.prune(keep=())  # Nothing was trained, so the folder is free.
        return None
    if step > config.trainer.steps:
        raise _refusal(folder, f"it is at step {step}, beyond trainer.steps={config.trainer.steps}")
    for damaged in steps[: steps.index(step)]:
        store.set_aside(damaged)
    _log.info("Resuming after step %d, from %s", step, checkpoint.path)
    if changed := [key for key in changes if key != "trainer.output_dir"]:
        _log.info("It was trained with %s", _describe(changes, changed))
    return checkpoint


def has_other_data(old: _Fingerprints, new: _Fingerprints) -> bool:
    """Whether the training prompts or their answers differ. The first release stored no hash of the answers."""
    return old.get("data.train") != new.get("data.train") or old.get("answers") not in (None, new.get("answers"))


def samples_differently(checkpoint: Checkpoint, config: Config) -> bool:
    """Whether the config changes the sampling, so that the checkpoint's responses would not fit the new ones."""
    earlier = _saved_config(checkpoint)
    is_shorter = config.rollout.max_new_tokens < earlier.rollout.max_new_tokens
    return is_shorter or any(_among(key, _SAMPLING) for key in _changes(earlier, config))


def changed_keys(earlier: Config, config: Config) -> list[str]:
    """The keys that differ between two configs and bear on the result."""
    return [key for key in _changes(earlier, config) if not _among(key, _NO_EFFECT_ON_RESULT)]


def _is_moved_base(folder: RunFolder, config: Config) -> bool:
    """Whether `model.path` is a new folder of the adapter's base. The stages after a finished one still need that."""
    if not config.model.lora:
        return False
    if load_config(folder.whole_run() / "config.yaml").model.path == config.model.path:  # A later stage checked it.
        return True
    if not Path(config.model.path, "config.json").is_file():
        return False
    fingerprint = open_weights(open_model(config.model.path)).fingerprint()
    return any(header.fingerprints["model.path"] == fingerprint for header in folder.checkpoints.headers().values())


def _saved_config(checkpoint: Checkpoint) -> Config:
    try:
        return Config.model_validate(checkpoint.header.config)
    except ValidationError as error:
        raise ConfigError(f"{checkpoint.path} was saved by a newer megatron-rl: {describe(error)}") from None


def _require_resumable(folder: RunFolder, changes: _Changes, by_path: bool) -> None:
    fixed = [*_FIXED, *(key for keys in _BY_CONTENT.values() for key in keys if by_path)]
    refused = [
        key for key, (old, new) in changes.items() if _among(key, fixed) or (key in _MAY_ONLY_GROW and new < old)
    ]
    if refused:
        raise _refusal(folder, f"it cannot be resumed, since it was trained with {_describe(changes, refused)}")


def _require_same_inputs(
    folder: RunFolder, changes: _Changes, old: _Fingerprints, new: _Fingerprints, data_may_change: bool
) -> None:
    def reason(name: str, what: str) -> str:
        if changed := [key for key in _BY_CONTENT[name] if key in changes]:
            return f"it cannot be resumed, since it was trained with {_describe(changes, changed)}"
        return f"{what} changed since"

    for key in ("model.path", "model.lora.path"):
        if old.get(key) != new.get(key):
            raise _refusal(folder, reason(key, f"the content of {key} has"))
    if not has_other_data(old, new):
        if old.get("rows") not in (None, new.get("rows")):
            _log.warning("data.train has the same prompts and answers, but other fields of its rows have changed.")
    elif not data_may_change:
        has_same_prompts = old.get("data.train") == new.get("data.train")
        what = "the answers or tests in data.train have" if has_same_prompts else "the content of data.train has"
        raise _refusal(folder, f"{reason('data.train', what)}. To go on with the new data, add data.may_change=true")


def _changes(earlier: Config, config: Config) -> _Changes:
    old = dict(leaves(config_tree(earlier)))
    new = dict(leaves(config_tree(config)))
    old["data.plain_rows"] = new["data.plain_rows"]  # It is inherited, and the fingerprints show any effect.
    for key in {"model.path", "model.lora.path"} & old.keys() & new.keys():  # A stage's model moves with its run.
        if old[key] and new[key] and _beside(earlier, Path(old[key])) == _beside(config, Path(new[key])):
            old[key] = new[key]
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _beside(config: Config, model: Path) -> Path:
    stages = config.trainer.output_dir.parent
    return model.relative_to(stages) if stages.name == "stages" and model.is_relative_to(stages) else model


def _among(key: str, names: Iterable[str]) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)


def _describe(changes: _Changes, keys: Iterable[str]) -> str:
    """Each key with the value that the run had, and then the one that the new config asks for."""
    return first_few([f"{key}={changes[key][0]} (this config has {changes[key][1]})" for key in keys], limit=10)


def _refusal(folder: RunFolder, reason: str, can_branch: bool = True) -> ConfigError:
    message = f"{folder.path} already holds a run, and {reason}. {CHOOSE_ANOTHER}"
    if can_branch and (steps := folder.checkpoints.steps()):
        newest = shlex.quote(str(folder.checkpoints.path(steps[0])))
        message += f"\nTo start the new run from this one's weights, also add model.path={newest}"
        if has_adapter(folder.checkpoints.path(steps[0])):
            message += "\nThey include its adapter, so leave out any model.lora.path"
    return ConfigError(message)
