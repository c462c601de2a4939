"""The optional libraries, and the commands that install them."""

import shlex
import sys
from importlib.util import find_spec

from megatron_rl.errors import ConfigError
from rollout.sglang import SGLANG_VERSION

LIBRARIES = {
    "gym": "reasoning_gym",
    "ray": "ray",
    "sglang": "sglang",
    "sglang-cpu": "sglang",
    "te": "transformer_engine",
    "tensorboard": "tensorboard",
    "wandb": "wandb",
}
"""By extra."""


def pip_install(*arguments: str) -> str:
    """For this interpreter, whether or not its environment is activated."""
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


def install_command(extra: str) -> str:
    """pip takes an extra's list from the installed package, so this works wherever that came from."""
    command = pip_install(*["--no-build-isolation"] * (extra == "te"), f"megatron-rl[{extra}]")
    return command + f" && {pip_install('--no-deps', f'sglang=={SGLANG_VERSION}')}" * (extra == "sglang-cpu")


def is_installed(extra: str) -> bool:
    return find_spec(LIBRARIES[extra]) is not None


def require(extra: str, user: str) -> None:
    """`user` is the setting that needs it."""
    if not is_installed(extra):
        raise ConfigError(f"{user} needs the {extra} extra. Install it with: {install_command(extra)}")
