"""An evaluation, or a choice among checkpoints, outside any run."""

import logging
from pathlib import Path

from rich.table import Table

from megatron_rl.algorithms.totals import Metrics
from megatron_rl.checkpoints.export import choose_checkpoint, require_intact
from megatron_rl.checkpoints.reader import open_weights
from megatron_rl.checkpoints.store import Checkpoint
from megatron_rl.config import Config, dump_config
from megatron_rl.data.readers import require_held_out_prompts
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.trainer.branch import model_source
from megatron_rl.trainer.evaluation.evaluator import EvaluationResult
from megatron_rl.trainer.evaluation.sampler import new_folder, sampler, without_adapter
from megatron_rl.trainer.evaluation.selection import list_candidates, select, write_candidate
from megatron_rl.utils.console import PlainConsole
from megatron_rl.utils.signals import StopSignals
from megatron_rl.workers.group import WorkerGroup
from moe.opening import is_checkpoint, open_model
from moe.peft_reader import PeftReader, source_fingerprint

_log = logging.getLogger(__name__)


def evaluate_standalone(config: Config, workers: WorkerGroup, signals: StopSignals) -> Metrics:
    require_held_out_prompts(config)
    folder = RunFolder(config)
    is_unused = folder.earlier_config() is None or not (folder.records.last_step() or folder.checkpoints.steps())
    checkpoint = named_checkpoint(config, folder)
    model = checkpoint or starting_model(config)
    sampling = without_adapter(config) if checkpoint else config
    name = checkpoint.path if checkpoint else config.model.source
    if adapter := sampling.model.starting_adapter:
        name = f"{name} with {adapter}"
    with new_folder(folder.evaluations, "alone") as output, sampler(sampling, model, workers, output) as evaluator:
        _log.info("Evaluating %s on %d prompts", name, len(evaluator.task.held_out))
        (output / "config.yaml").write_text(dump_config(config), "utf-8")
        with signals:
            results = evaluator.evaluate(signals.check, output, checkpoint.header.step if checkpoint else 0)
    if is_unused and not checkpoint and not folder.final_model.exists():
        with folder:
            folder.begin_after(0, reported=False)
            folder.records.add("metrics", {"step": 0, **results.metrics})
    _show(results)
    _log.info("Saved the evaluation to %s", output)
    return results.metrics


def select_standalone(config: Config, workers: WorkerGroup, signals: StopSignals, target: Path | None) -> None:
    candidates = list(list_candidates(config.select.candidates))
    with new_folder(RunFolder(config).evaluations, "select") as output, signals:
        chosen = select(config, candidates, workers, output, signals.check)
    _log.info("Saved the measurements to %s", output)
    if target:
        write_candidate(chosen, target)
        _log.info("Saved the model to %s", target)


def starting_model(config: Config) -> Checkpoint | str:
    source = model_source(config)
    return require_intact(Path(source)) if is_checkpoint(Path(source)) else source


def named_checkpoint(config: Config, folder: RunFolder) -> Checkpoint | None:
    """The checkpoint that `evaluation.checkpoint` names, if there is one."""
    wanted = config.evaluation.checkpoint
    if wanted == "none" or (wanted == "latest" and not folder.checkpoints.steps()):
        return None
    if wanted not in ("latest", "best"):
        return choose_checkpoint(Path(wanted), best=False)
    checkpoint = choose_checkpoint(folder.path, best=wanted == "best")
    is_this_runs = wanted == "best" or (_has_same_model(checkpoint, config) and _has_same_adapter(checkpoint, config))
    return checkpoint if is_this_runs else None


def _has_same_model(checkpoint: Checkpoint, config: Config) -> bool:
    """Whether the checkpoint was trained from the config's model."""
    started_from = checkpoint.header.config["model"]
    if (started_from["path"], started_from.get("revision")) == (config.model.path, config.model.revision):
        return True
    return checkpoint.header.fingerprints["model.path"] == open_weights(open_model(model_source(config))).fingerprint()


def _has_same_adapter(checkpoint: Checkpoint, config: Config) -> bool:
    """Whether the checkpoint was trained from the config's `model.lora.path`, if there is one."""
    adapter = config.model.starting_adapter
    started_from = checkpoint.header.config["model"].get("lora") or {}
    if adapter is None or adapter == started_from.get("path"):
        return True
    fingerprint = source_fingerprint(PeftReader(adapter, open_model(checkpoint.path)).adapter)
    return checkpoint.header.fingerprints.get("model.lora.path") == fingerprint


def _show(results: EvaluationResult) -> None:
    table = Table("benchmark", "problems", "figure", "value", "95% interval", box=None)
    for name, benchmark in results.benchmarks.items():
        if benchmark["continuous"]:
            table.add_row(name, str(benchmark["problems"]), "mean reward", f"{benchmark['reward']:.3f}")
            if not benchmark["accuracy"]:
                continue
        for figure, each in benchmark["figures"].items():
            interval = f"{each['low']:.1%} to {each['high']:.1%}"
            table.add_row(name, str(benchmark["problems"]), figure, f"{each['value']:.1%}", interval)
    PlainConsole().print(table)
    if failed := results.metrics["eval/failed"]:
        _log.warning("Graders failed on %.1f%% of the responses, which count as wrong.", 100 * failed)
