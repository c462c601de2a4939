"""A checkpoint's `untrained/` folder, with the tensors that its export needs beside the trained weights.

A run's checkpoints share these files through hard links. So that damage to one file cannot make them all useless, the
files have checksums of their own, which only an export verifies. A resumed run does not need them.
"""

import shutil
from pathlib import Path

from megatron_rl.checkpoints.files import find_damage, manifest_of
from moe.durable import write_json
from moe.errors import InputError, first_few
from moe.families import family_of
from moe.folder import ModelFolder, read_json
from moe.reader import WeightReader
from moe.untrained import UntrainedTensors
from moe.weight_files import open_tensors
from moe.writer import link_or_copy, write_shards

SHARED_SUFFIX = ".safetensors"
_FOLDER = "untrained"
_CONTENTS = "contents.json"


def save_untrained(untrained: UntrainedTensors, checkpoint: Path, earlier: Path | None) -> None:
    """`earlier` is a checkpoint with the same tensors. If it is still there, they are not written again."""
    if not untrained:
        return
    folder = checkpoint / _FOLDER
    folder.mkdir()
    if earlier and (earlier / _FOLDER).is_dir():
        for path in (earlier / _FOLDER).iterdir():
            copy = link_or_copy if path.suffix == SHARED_SUFFIX else shutil.copyfile
            copy(path, folder / path.name)
        return
    if untrained.tensors:
        write_shards(folder, untrained.stream())
    files = manifest_of(folder, folder.glob(f"*{SHARED_SUFFIX}"))
    write_json(folder / _CONTENTS, {"files": files, "copies": untrained.copies})


def open_untrained(model: ModelFolder) -> UntrainedTensors:
    """The untrained tensors of a model's folder or of a checkpoint."""
    if model.checkpoint is None:
        return WeightReader(model).untrained() if family_of(model.config).untrained_modules() else UntrainedTensors()
    folder = model.checkpoint / _FOLDER
    if not folder.exists():
        return UntrainedTensors()
    contents = read_json(folder / _CONTENTS)
    if damage := find_damage(folder, contents["files"]):
        raise InputError(
            f"{folder} is damaged: {first_few(damage)}. The run can still be resumed, "
            "and its next checkpoint takes these tensors from the starting model again"
        )
    return UntrainedTensors(open_tensors(folder) if contents["files"] else {}, contents["copies"])
