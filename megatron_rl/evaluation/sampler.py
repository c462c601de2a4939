"""Starts an engine and graders for a stored model. It starts no actor, so it needs memory for the engine only."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from pathlib import Path

from megatron_rl.blueprint import Blueprint
from megatron_rl.checkpoints.export import write_checkpoint
from megatron_rl.checkpoints.store import Checkpoint
from megatron_rl.config import Config, config_tree
from megatron_rl.engines import embedded_engine
from megatron_rl.errors import ConfigError
from megatron_rl.evaluation.evaluator import Evaluator
from megatron_rl.inputs import open_inputs
from megatron_rl.launch.group import WorkerGroup
from megatron_rl.launch.servers import open_sglang
from megatron_rl.launch.start import start_graders
from moe.reader import WeightReader
from moe.weights import Bucket
from rollout.engine import Engine


@contextmanager
def sampler(config: Config, model: Checkpoint | str, workers: WorkerGroup, scratch: Path) -> Iterator[Evaluator]:
    """`scratch` is a folder that servers on other nodes can read."""
    with ExitStack() as cleanup:
        if isinstance(checkpoint := model, Checkpoint):
            model = f"{cleanup.enter_context(tempfile.TemporaryDirectory(prefix='.', dir=scratch))}/model"
            write_checkpoint(checkpoint, Path(model), None)
        inputs = open_inputs(_for_sampling(config, str(model)), workers.on_ranks("hardware")[0], workers.ranks)
        assert inputs.task
        graders = cleanup.enter_context(start_graders(config, inputs.task.graders))
        yield Evaluator(_engine(inputs.blueprint, workers, scratch, cleanup), inputs.task, graders)


@contextmanager
def new_folder(parent: Path, name: str) -> Iterator[Path]:
    """None overwrites another. One that stays empty is removed."""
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
    """Without what only training needs. Upcycling changes no output."""
    tree = config_tree(config)
    for section in ("parallel", "algorithm", "critic", "router", "sft"):
        del tree[section]
    tree["model"] |= {"path": model, "upcycle": None, "freeze": [], "megatron": {}, "backend": "torch"}
    tree["router"] = {"fp32": config.router.fp32, "compare_with_engine": False} if not config.router.fp32 else {}
    tree["reward"]["overlong_buffer"] = None
    tree["trainer"]["share_prompts"] = "auto"
    rollout = tree["rollout"]
    rollout |= {"sync": "disk", "offload": False} if rollout["engine"] == "sglang" else {}
    if rollout["engine"] == "replay":
        tree["rollout"] = {key: rollout[key] for key in ("max_new_tokens", "stop_token_ids", "max_batch", "group_size")}
    return Config.model_validate(tree)


class _StoredWeights:
    def __init__(self, blueprint: Blueprint) -> None:
        self._reader, self._blueprint = WeightReader(blueprint.model), blueprint

    def __iter__(self) -> Iterator[Bucket]:
        for name, stored in self._blueprint.model.table.items():
            yield [(name, self._reader.whole(name).to(stored.dtype(self._blueprint.dtype)))]


def _engine(blueprint: Blueprint, workers: WorkerGroup, output: Path, cleanup: ExitStack) -> Engine:
    weights, rollout = _StoredWeights(blueprint), blueprint.config.rollout
    if rollout.engine != "sglang":
        (engine := embedded_engine(blueprint)).load_weights(weights)
        return engine
    servers = cleanup.enter_context(
        closing(open_sglang(blueprint, workers, output / "logs", output / "weight-sync", 0))
    )
    if rollout.urls:
        servers.load_weights(weights)
    else:
        servers.keep_starting_weights()
    return servers
