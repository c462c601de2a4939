"""Evaluates a checkpoint or a model once. It starts no actor, so it needs memory for the engine only."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from megatron_rl.blueprint import Blueprint
from megatron_rl.checkpoints.export import choose_checkpoint, write_checkpoint
from megatron_rl.checkpoints.store import Checkpoint
from megatron_rl.config import Config, config_tree, dump_config
from megatron_rl.engines import embedded_engine
from megatron_rl.errors import ConfigError
from megatron_rl.evaluation.evaluator import Evaluator, Results
from megatron_rl.inputs import open_inputs
from megatron_rl.launch.group import WorkerGroup
from megatron_rl.launch.servers import open_sglang
from megatron_rl.launch.start import start_graders
from megatron_rl.stopping import StopSignals
from megatron_rl.tracking.run_folder import RunFolder
from moe.folder import open_model
from moe.reader import WeightReader
from moe.weights import Bucket
from rollout.engine import Engine
from rollout.types import Outlet

_log = logging.getLogger(__name__)


def evaluate_alone(config: Config, workers: WorkerGroup, signals: StopSignals) -> None:
    folder = RunFolder(config)
    is_unused = folder.earlier_config() is None or not (folder.records.last_step() or folder.checkpoints.steps())
    checkpoint = _checkpoint(config, folder)
    with ExitStack() as cleanup:
        output = cleanup.enter_context(_NewFolder(folder.evaluations))
        model = config.model.path
        if checkpoint:  # Beside the run, where servers on other nodes can read it.
            model = f"{cleanup.enter_context(tempfile.TemporaryDirectory(prefix='.', dir=output))}/model"
            write_checkpoint(checkpoint, Path(model), None)
        inputs = open_inputs(_for_sampling(config, model), workers.on_ranks("hardware")[0], workers.ranks)
        assert inputs.task
        graders = cleanup.enter_context(start_graders(config, inputs.task.graders))
        _log.info("Evaluating %s on %d prompts", checkpoint.path if checkpoint else model, len(inputs.task.held_out))
        engine = _engine(inputs.blueprint, workers, output, cleanup)
        (output / "config.yaml").write_text(dump_config(config), "utf-8")
        with signals:
            results = Evaluator(engine, inputs.task, graders).evaluate(signals.check, output)
    if is_unused and not checkpoint and not folder.final_model.exists():
        with folder:
            folder.begin_after(0, reported=False)
            folder.records.add("metrics", {"step": 0, **results.metrics})
    _show(results)
    _log.info("Saved the evaluation to %s", output)


class _NewFolder:
    """No evaluation overwrites another. One that leaves nothing leaves no folder."""

    def __init__(self, parent: Path) -> None:
        self._parent = parent

    def __enter__(self) -> Path:
        for number in count(1):
            self._path = self._parent / f"alone_{number}"
            try:
                self._path.mkdir(parents=True)
                break
            except OSError as error:
                if not self._path.exists():
                    raise ConfigError(
                        f"cannot write to {self._parent}: {error.strerror}. Set trainer.output_dir"
                    ) from None
        return self._path

    def __exit__(self, *exception: object) -> None:
        if not any(self._path.iterdir()):
            self._path.rmdir()


def _checkpoint(config: Config, folder: RunFolder) -> Checkpoint | None:
    wanted = config.evaluation.checkpoint
    if wanted == "none" or (wanted == "latest" and not folder.checkpoints.steps()):
        return None
    if wanted not in ("latest", "best"):
        return choose_checkpoint(Path(wanted), best=False)
    checkpoint = choose_checkpoint(folder.path, best=wanted == "best")
    started_from = checkpoint.header.config["model"]["path"]
    if wanted == "best" or started_from == config.model.path:
        return checkpoint
    same = checkpoint.header.fingerprints["model.path"] == WeightReader(open_model(config.model.path)).fingerprint()
    return checkpoint if same else None


def _for_sampling(config: Config, model: str) -> Config:
    """Without what only training needs. Upcycling changes no output."""
    tree = config_tree(config)
    for section in ("parallel", "algorithm", "critic", "router"):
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

    def __len__(self) -> int:
        return len(self._blueprint.model.table)

    def __iter__(self) -> Iterator[Bucket]:
        for name, stored in self._blueprint.model.table.items():
            yield [(name, self._reader.whole(name).to(stored.dtype(self._blueprint.dtype)))]

    def open_outlets(self, outlet: Outlet) -> list[Any]:
        raise NotImplementedError("without ranks, weights travel by disk")

    def on_outlets(self, method: str, *arguments: Any) -> list[Any]:
        raise NotImplementedError("without ranks, weights travel by disk")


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


def _show(results: Results) -> None:
    table = Table("benchmark", "problems", "figure", "value", "95% interval", box=None)
    for name, benchmark in results.benchmarks.items():
        for figure, each in benchmark["figures"].items():
            interval = f"{each['low']:.1%} to {each['high']:.1%}"
            table.add_row(name, str(benchmark["problems"]), figure, f"{each['value']:.1%}", interval)
    Console(markup=False, highlight=False, emoji=False).print(table)
    if failed := results.metrics["eval/failed"]:
        _log.warning("Graders failed on %.1f%% of the responses, which count as wrong.", 100 * failed)
