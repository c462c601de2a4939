"""Asks SGLang whether it would start with given arguments, on this machine's CPU or on a GPU that is not here.

SGLang is imported once, in a subprocess. It keeps its settings in globals, so each server is checked in a fork of that.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from moe.errors import EngineError
from rollout.sglang import launcher
from rollout.sglang.arguments import Arguments
from rollout.sglang.environment import settings_variables
from rollout.sglang.fake_gpu import Gpu, pretend_to_have

_LOG_LINES = 12


@dataclass(frozen=True)
class ServerSpec:
    """A server to check."""

    arguments: Arguments
    model_config: dict[str, Any]
    """The model's config.json, which is used if the model's folder is not on this machine."""


@dataclass(frozen=True)
class Resolution:
    """What SGLang makes of a server's arguments."""

    refusal: str | None
    """Why SGLang would not start, or None if it would."""
    settings: dict[str, Any]
    """The settings that SGLang would run with, as `/server_info` gives them."""
    unchecked: str | None = None
    """The error that kept the rest of the startup from being checked, after SGLang had accepted the arguments."""


_cache: dict[tuple[Gpu | None, str], Resolution] = {}
"""Earlier results, since the stages of a run mostly have the same servers."""


def resolve(specs: Sequence[ServerSpec], gpu: Gpu | None) -> list[Resolution]:
    """Checks each server as on this GPU, or as on a CPU if `gpu` is None."""
    keys = [(gpu, json.dumps(asdict(spec))) for spec in specs]
    new = {key: spec for key, spec in zip(keys, specs, strict=True) if key not in _cache}
    if new:
        _cache.update(zip(new, _resolve_in_subprocess(list(new.values()), gpu), strict=True))
    return [_cache[key] for key in keys]


def _resolve_in_subprocess(specs: Sequence[ServerSpec], gpu: Gpu | None) -> list[Resolution]:
    with tempfile.TemporaryDirectory(prefix="sglang-", ignore_cleanup_errors=True) as scratch:
        result = subprocess.run(
            [sys.executable, "-m", __name__, scratch],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "SGLANG_CACHE_DIR": scratch, "TMPDIR": scratch},
            input=json.dumps({"gpu": gpu, "specs": [asdict(spec) for spec in specs]}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        launcher.raise_if_refused(result.returncode, result.stdout)
        results = [Path(scratch, str(number), "resolution.json") for number in range(len(specs))]
        if result.returncode or not all(path.exists() for path in results):
            last_lines = result.stdout.strip().splitlines()[-_LOG_LINES:]
            heading = f"the check of SGLang's arguments crashed, with exit code {result.returncode}:"
            raise EngineError("\n".join([heading, *last_lines]))
        return [Resolution(**json.loads(path.read_text())) for path in results]


def _write_resolution(spec: ServerSpec, folder: Path) -> None:
    from rollout.sglang import startup

    arguments = spec.arguments
    folder.mkdir()
    if not Path(arguments.fixed["model_path"], "config.json").exists():
        (folder / "config.json").write_text(json.dumps(spec.model_config))
        arguments = arguments.with_fixed(model_path=str(folder))
    os.environ.update(settings_variables(arguments))
    try:
        server_args = startup.resolve_arguments(arguments)
        resolution = Resolution(None, server_args.resolved_dict(), _try_start(server_args))
    except startup.SETTING_ERRORS as error:
        resolution = Resolution(startup.error_message(error), {})
    (folder / "resolution.json").write_text(json.dumps(asdict(resolution), default=str))


def _try_start(server_args: Any) -> str | None:
    """Goes through the startup, and raises if SGLang rejects a setting.

    Any other error is only described in the result, since some valid options need a real GPU to build the model.
    """
    from rollout.sglang import dry_start, startup

    try:
        dry_start.start(server_args)
    except startup.SETTING_ERRORS:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {startup.error_message(error)}"
    return None


def main() -> None:
    launcher.require_version()
    request = json.load(sys.stdin)
    if request["gpu"]:
        pretend_to_have(Gpu(*request["gpu"]))
    launcher.prepare_process(on_cpu=not request["gpu"])
    from rollout.sglang import dry_start

    dry_start.import_models({spec["model_config"]["architectures"][0] for spec in request["specs"]})
    for number, fields in enumerate(request["specs"]):
        spec = ServerSpec(Arguments(**fields["arguments"]), fields["model_config"])
        fork = multiprocessing.get_context("fork").Process(
            target=_write_resolution, args=[spec, Path(sys.argv[1], str(number))]
        )
        fork.start()
        fork.join()
        if fork.exitcode:
            sys.exit(f"its process ended with {fork.exitcode}")


if __name__ == "__main__":
    main()
