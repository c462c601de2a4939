"""Versions, what is missing, and the commands that fix it. It imports none of the libraries."""

import platform
import shutil
import tomllib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from megatron_rl.config import Config
from megatron_rl.config.stages import runs_of
from megatron_rl.tools.doctor.checkup import Checkup
from megatron_rl.utils.extras import GPU_INSTALL, LIBRARIES, install_command, pip_install

_PROJECT = "megatron-rl"
_SHOWN = ("megatron-core", "torch", "transformers")
_USES = {
    "sglang": "rollout.engine=sglang",
    "ray": "launcher.name=ray",
    "te": "model.backend=te",
    "gym": "reasoning-gym: sources",
    "tensorboard": "tensorboard.enabled",
    "wandb": "wandb.enabled",
}
_PROGRAMS = {"bwrap": ("bubblewrap", "grading code"), "g++": ("g++", "grading C++")}


def check_installation(config: Config, checkup: Checkup) -> None:
    version, requirements = _project()
    checkup.note("ok", _PROJECT, f"{version}, on Python {platform.python_version()}")
    for each in (each for each in requirements if not each.marker):
        if lack := _lack(each):
            checkup.note("FAIL", each.name, f"{lack}. Run: {pip_install(str(each))}")
        elif each.name in _SHOWN:
            checkup.note("ok", each.name, metadata.version(each.name))
    needed = {extra for run in runs_of(config) for extra in _needed_extras(run)}
    on_gpu = shutil.which("nvidia-smi") is not None
    for extra, use in _USES.items():
        library = LIBRARIES[extra].replace("_", "-")
        requirement = next((each for each in requirements if each.name == library), Requirement(library))
        if not (lack := _lack(requirement)):
            checkup.note("ok", library, metadata.version(library))
            continue
        remedy = _remedy(extra, on_gpu)
        if extra in needed:
            checkup.note("FAIL", library, f"{lack}, and this config has {use}. {remedy}")
        else:
            checkup.note("skip", library, f"{lack}. It is for {use}. {remedy}")
    for program, (package, use) in _PROGRAMS.items():
        missing = f"not installed. It is for {use}. On Debian or Ubuntu, run: apt-get install {package}"
        checkup.note("ok" if (path := shutil.which(program)) else "skip", program, path or missing)


def installed_versions() -> dict[str, str | None]:
    """Those on which all nodes must agree."""
    return {name: _version(name) for name in (_PROJECT, *_SHOWN, "sglang", "transformer-engine")}


def _project() -> tuple[str, list[Requirement]]:
    """The project's version and requirements, also in a checkout that is not installed."""
    if version := _version(_PROJECT):
        return version, [Requirement(line) for line in metadata.requires(_PROJECT) or []]
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    lines = list(project["dependencies"])
    for extra, listed in project["optional-dependencies"].items():
        lines += [f"{line}; extra == '{extra}'" for line in listed]
    return f"{project['version']}, from a checkout", [Requirement(line) for line in lines]


def _remedy(extra: str, on_gpu: bool) -> str:
    if extra == "te":
        return f"See docs/install.md, and run: {install_command(extra)}" if on_gpu else "It needs an NVIDIA GPU"
    if extra == "sglang" and on_gpu:
        return f"`{GPU_INSTALL}` installs all that a GPU needs. For SGLang alone, run: {install_command(extra)}"
    return f"Run: {install_command('sglang-cpu' if extra == 'sglang' else extra)}"


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _lack(requirement: Requirement) -> str | None:
    if (found := _version(requirement.name)) is None:
        return "not installed"
    fits = requirement.specifier.contains(found, prereleases=True)
    return None if fits else f"{found} is installed in place of {requirement.specifier}"


def _needed_extras(config: Config) -> Iterator[str]:
    uses = {
        "sglang": config.rollout.starts_servers,
        "ray": config.launcher.name == "ray",
        "te": config.model.backend == "te",
        "gym": any(source.is_endless for source in (*config.data.train, *config.data.eval)),
        "tensorboard": config.tensorboard.enabled,
        "wandb": config.wandb.is_on,
    }
    return (extra for extra, is_used in uses.items() if is_used)
