"""What a run with `model.lora` says of its adapter, and how it leaves that adapter in its folder."""

import logging
import shutil
from pathlib import Path

from megatron_rl.checkpoints.adapter import AdapterRecord
from megatron_rl.config.fields import changed
from megatron_rl.runtime.run_spec import RunSpec
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.workers.actor_group import ActorGroup
from moe.errors import first_few
from moe.lora import Adapter
from moe.peft_folder import TOKENIZER_CONFIG, adapter_folder, has_other_base
from moe.peft_format import write_adapter

_log = logging.getLogger(__name__)


def announce_adapter(run_spec: RunSpec) -> None:
    adapter = run_spec.adapter
    if adapter is None:
        return
    settings = adapter.settings
    share = adapter.size / sum(stored.size for stored in run_spec.model.table.values())
    _log.info(
        "LoRA: rank %d and alpha %g on %s. It trains %s parameters, %.1f%% of the model's",
        *(settings["r"], settings["lora_alpha"], ", ".join(sorted(adapter.targets)), f"{adapter.size:,}", 100 * share),
    )
    if adapter.source:
        _announce_start(adapter, adapter.source, run_spec)


def _announce_start(adapter: Adapter, source: str, run_spec: RunSpec) -> None:
    settings = adapter.settings
    base = settings.get("base_model_name_or_path") or "an unnamed model"
    _log.info("It starts from %s, an adapter for %s, and keeps that one's rank, alpha and targets", source, base)
    folder = adapter_folder(source)
    if has_other_base(folder, run_spec.model):
        _log.warning("It was trained on other weights than those of %s.", run_spec.model.source)
    lora = run_spec.config.model.lora
    if lora and changed(lora, ["targets"]) and (absent := set(lora.targets) - adapter.targets):
        _log.warning("%s in model.lora.targets has no effect: that adapter has no factors there", min(absent))
    if settings.get("lora_dropout"):
        _log.info("Its lora_dropout of %s is not applied: training uses no dropout", settings["lora_dropout"])
    if idle := adapter.idle_modules:
        _log.info("Its factors for %s are left out. They were never trained, and change nothing", first_few(idle))
    if (folder / TOKENIZER_CONFIG).exists():
        _log.info("Its tokenizer and chat template are not used. The run takes those of model.path")


def make_room_for_adapter(folder: RunFolder) -> Path:
    """The run's `adapter/`, vacant. An earlier adapter there is kept in `superseded/`."""
    target = folder.adapter
    folder.supersede(target)
    for draft in folder.path.glob(f".{target.name}.*"):
        shutil.rmtree(draft, ignore_errors=True)
    return target


def save_final_adapter(adapter: Adapter, record: AdapterRecord, actors: ActorGroup, folder: RunFolder) -> None:
    factors = actors.adapter_factors()
    target = make_room_for_adapter(folder)
    write_adapter(target, adapter, lambda part: factors[str(part)], record.base, record.base_fingerprint)
    _log.info("Saved the adapter to %s", target)
