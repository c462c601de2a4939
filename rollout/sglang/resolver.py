"""Asks SGLang whether it would start with some arguments, on this machine's CPU or on a GPU that is not here.

SGLang is imported once, in a subprocess. It keeps its settings in globals, so each question gets a fork of that.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from moe.errors import EngineError
from rollout.sglang import launcher
from rollout.sglang.arguments import Arguments
from rollout.sglang.environment import settings_variables
from rollout.sglang.fake_gpu import Gpu, pretend_to_have

_LOG_LINES = 12


@dataclass(frozen=True)
class Question:
    arguments: Arguments
    model_config: dict[str, Any]
    """Stands in for the model where its folder is not on this machine."""


@dataclass(frozen=True)
class Resolution:
    refusal: str | None
    """Why SGLang would not start."""
    settings: dict[str, Any]
    """Otherwise, the settings that it would run with, as `/server_info` gives them."""


def resolve(questions: Sequence[Question], gpu: Gpu | None) -> list[Resolution]:
    """Without a GPU, they are resolved for a CPU."""
    return _ask_subprocess(json.dumps({"gpu": gpu, "questions": [asdict(each) for each in questions]}))


@cache  # A run's stages mostly ask the same.
def _ask_subprocess(request: str) -> list[Resolution]:
    with tempfile.TemporaryDirectory(prefix="sglang-", ignore_cleanup_errors=True) as scratch:
        result = subprocess.run(
            [sys.executable, "-m", __name__, scratch],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "SGLANG_CACHE_DIR": scratch, "TMPDIR": scratch},
            input=request,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        launcher.raise_any_refusal(result.returncode, result.stdout)
        answers = [Path(scratch, str(number), "answer.json") for number in range(len(json.loads(request)["questions"]))]
        if result.returncode or not all(answer.exists() for answer in answers):
            ending = result.stdout.strip().splitlines()[-_LOG_LINES:]
            heading = f"the check of SGLang's arguments crashed, with exit code {result.returncode}:"
            raise EngineError("\n".join([heading, *ending]))
        return [Resolution(**json.loads(answer.read_text())) for answer in answers]


def _answer(question: Question, folder: Path) -> None:
    from rollout.sglang import startup

    arguments = question.arguments
    folder.mkdir()
    if not Path(arguments.fixed["model_path"], "config.json").exists():
        (folder / "config.json").write_text(json.dumps(question.model_config))
        arguments = arguments.with_fixed(model_path=str(folder))
    os.environ.update(settings_variables(arguments))
    try:
        resolution = Resolution(None, startup.rehearse(arguments))
    except startup.REFUSALS as error:
        logging.exception("SGLang refused the arguments")
        resolution = Resolution(startup.reason(error), {})
    (folder / "answer.json").write_text(json.dumps(asdict(resolution), default=str))


def main() -> None:
    launcher.require_version()
    request = json.load(sys.stdin)
    if request["gpu"]:
        pretend_to_have(Gpu(*request["gpu"]))
    launcher.prepare_process(on_cpu=not request["gpu"])
    from rollout.sglang import startup

    startup.import_modules()
    for number, question in enumerate(request["questions"]):
        if child := os.fork():
            if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                sys.exit(code)
            continue
        try:
            _answer(
                Question(Arguments(**question["arguments"]), question["model_config"]), Path(sys.argv[1], str(number))
            )
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


if __name__ == "__main__":
    main()
