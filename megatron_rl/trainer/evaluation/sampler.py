"""Starts an engine and graders for a stored model. It starts no actor, so it needs memory for the engine only."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from pathlib import Path

from megatron_rl.checkpoints.export import write_checkpoint
from megatron_rl.checkpoints.store import Checkpoint
from megatron_rl.config import Config, config_tree
from megatron_rl.config.data import PAIR_KEYS
from megatron_rl.experience.grading import check_rows
from megatron_rl.experience.rollout_functions import open_rollout_function
from megatron_rl.runtime.hardware import Hardware, local_device
from megatron_rl.runtime.memory import BUCKET_BYTES
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.trainer.engines import embedded_engine
from megatron_rl.trainer.evaluation.evaluator import Evaluator
from megatron_rl.trainer.inputs import open_inputs
from megatron_rl.trainer.starting_adapter import require_unmerged_adapter
from megatron_rl.utils.errors import ConfigError
from megatron_rl.workers.group import WorkerGroup
from megatron_rl.workers.servers import open_sglang
from megatron_rl.workers.start import start_graders
from moe.fp8 import quantized_bucket
from moe.opening import open_model
from moe.peft_reader import merge_adapter
from moe.reader import WeightReader
from moe.upcycle import plan_upcycling, write_upcycled
from moe.weights import Bucket, in_buckets
from rollout.engine import Engine
from rollout.sglang.model import reads_weight_files


@contextmanager
def sampler(config: Config, model: Checkpoint | str, workers: WorkerGroup, scratch: Path) -> Iterator[Evaluator]:
    """`scratch` is a folder that servers on other nodes can read. Any `model.lora.path` is merged into the model."""
    with ExitStack() as cleanup:
        path = as_model_folder(config, model, scratch, cleanup)
        inputs = open_inputs(_for_sampling(config, path), workers.hardware()[0], workers.ranks)
        assert inputs.task
        graders = cleanup.enter_context(start_graders(config, inputs.task.graders))
        check_rows(inputs.task, graders)
        rollout_function = cleanup.enter_context(open_rollout_function(inputs.task, graders))
        engine = stored_engine(inputs.run_spec, workers, scratch, cleanup)
        yield Evaluator(engine, inputs.task, graders, rollout_function)


def as_model_folder(config: Config, model: Checkpoint | str, scratch: Path, cleanup: ExitStack) -> str:
    """An engine reads neither a checkpoint nor an adapter, so they are exported into `scratch` until the clean-up."""
    adapter = config.model.starting_adapter
    if not (adapter or isinstance(model, Checkpoint)):
        return model
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=scratch)))
    if isinstance(model, Checkpoint):
        write_checkpoint(model, folder / "model", None, base=config.model.source)
        model = str(folder / "model")
    if not adapter:
        return model
    require_unmerged_adapter(config)
    base = open_model(model)
    if config.model.upcycle and not base.architecture.experts:
        upcycled = plan_upcycling(base, folder / "upcycled", **dict(config.model.upcycle))
        write_upcycled(base, upcycled, config.trainer.seed)
        base = upcycled
    merge_adapter(adapter, base, folder / "merged", Hardware.of(local_device()).dtype(config.model.dtype))
    return str(folder / "merged")


def without_adapter(config: Config) -> Config:
    """The config for a model that training has left, which already includes any adapter."""
    return config.with_values("model", lora=None, freeze=[])


@contextmanager
def new_folder(parent: Path, name: str) -> Iterator[Path]:
    """A new, numbered folder. It is removed again if it stays empty."""
    for number in count(1):
        try:
            (path := parent / f"{name}_{number}").mkdir(parents=True)
            break
        except OSError as error:
            if not path.exists():
                raise ConfigError(f"cannot write to {parent}: {error.strerror}. Set trainer.output_dir") from None
    try:
        yield path
    finally:
        if not any(path.iterdir()):
            path.rmdir()


def _for_sampling(config: Config, model: str) -> Config:
    """The config without what only training needs. Upcycling changes no output."""
    tree = config_tree(config)
    for section in ("parallel", "algorithm", "critic", "teacher", "router", "sft"):
        del tree[section]
    tree["model"] |= {"path": model, "revision": None, "upcycle": None, "lora": None}
    tree["model"] |= {"freeze": [], "megatron": {}, "backend": "torch"}
    if not config.router.fp32:
        tree["router"] = {"fp32": False, "compare_with_engine": False}
    tree["data"] |= dict.fromkeys(PAIR_KEYS)
    tree["reward"]["overlong_buffer"] = None
    tree["trainer"]["share_prompts"] = "auto"
    rollout = tree["rollout"]
    if rollout["engine"] == "sglang":
        rollout |= {"sync": "disk", "offload": False}
    if rollout["engine"] == "replay":
        kept = ("max_new_tokens", "stop_token_ids", "stop", "max_batch", "cuda_graphs", "group_size", "quantization")
        tree["rollout"] = {key: rollout[key] for key in kept}
    return Config.model_validate(tree)


class _StoredWeights:
    def __init__(self, run_spec: RunSpec) -> None:
        self._reader = WeightReader(run_spec.model)
        self._run_spec = run_spec

    def __iter__(self) -> Iterator[Bucket]:
        dtype = self._run_spec.dtype
        fp8 = self._run_spec.fp8_layout  # The embedded engine rounds by itself.
        for bucket in in_buckets(self._run_spec.model.table, BUCKET_BYTES // dtype.itemsize):
            tensors = [(stored.name, self._reader.whole(stored.name, dtype)) for stored in bucket]
            yield quantized_bucket(tensors, fp8.quantized) if fp8 else tensors


def stored_engine(run_spec: RunSpec, workers: WorkerGroup, output: Path, cleanup: ExitStack) -> Engine:
    """An engine that has the weights of the run spec's model."""
    weights = _StoredWeights(run_spec)
    rollout = run_spec.config.rollout
    if rollout.engine != "sglang":
        engine = embedded_engine(run_spec)
        engine.load_weights(weights)
        return engine
    servers = cleanup.enter_context(closing(open_sglang(run_spec, workers, output / "logs", output / "weight-sync", 0)))
    if rollout.urls or run_spec.fp8_layout or not reads_weight_files(run_spec.model):
        servers.load_weights(weights)
    else:
        servers.keep_starting_weights()
    return servers
