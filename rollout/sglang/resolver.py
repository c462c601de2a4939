"""Asks SGLang whether it would start with some arguments, on this machine's CPU or on a GPU that is not here.

SGLang is imported once, in a subprocess. It keeps its settings in globals, so each question gets a fork of that.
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
    unchecked: str | None = None
    """What kept the check from following the start to its end, after the arguments had been accepted."""


_known: dict[tuple[Gpu | None, str], Resolution] = {}
"""A run's stages mostly ask the same."""


def resolve(questions: Sequence[Question], gpu: Gpu | None) -> list[Resolution]:
    """Without a GPU, they are resolved for a CPU."""
    keys = [(gpu, json.dumps(asdict(question))) for question in questions]
    if new := {key: question for key, question in zip(keys, questions, strict=True) if key not in _known}:
        _known.update(zip(new, _ask_subprocess(list(new.values()), gpu), strict=True))
    return [_known[key] for key in keys]


def _ask_subprocess(questions: Sequence[Question], gpu: Gpu | None) -> list[Resolution]:
    with tempfile.TemporaryDirectory(prefix="sglang-", ignore_cleanup_errors=True) as scratch:
        result = subprocess.run(
            [sys.executable, "-m", __name__, scratch],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "SGLANG_CACHE_DIR": scratch, "TMPDIR": scratch},
            input=json.dumps({"gpu": gpu, "questions": [asdict(question) for question in questions]}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        launcher.raise_any_refusal(result.returncode, result.stdout)
        answers = [Path(scratch, str(number), "answer.json") for number in range(len(questions))]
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
        server_args = startup.resolved(arguments)
        resolution = Resolution(None, server_args.resolved_dict(), _follow_start(server_args))
    except startup.REFUSALS as error:
        resolution = Resolution(startup.reason(error), {})
    (folder / "answer.json").write_text(json.dumps(asdict(resolution), default=str))


def _follow_start(server_args: Any) -> str | None:
    """Some of SGLang's options need a real GPU or kernel to build the model. A user may rightly ask for those."""
    from rollout.sglang import dry_start, startup

    try:
        dry_start.start(server_args)
    except startup.REFUSALS:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {startup.reason(error)}"
    return None


def main() -> None:
    launcher.require_version()
    request = json.load(sys.stdin)
    if request["gpu"]:
        pretend_to_have(Gpu(*request["gpu"]))
    launcher.prepare_process(on_cpu=not request["gpu"])
    from rollout.sglang import dry_start

    dry_start.import_models({question["model_config"]["architectures"][0] for question in request["questions"]})
    for number, fields in enumerate(request["questions"]):
        question = Question(Arguments(**fields["arguments"]), fields["model_config"])
        fork = multiprocessing.get_context("fork").Process(
            target=_answer, args=[question, Path(sys.argv[1], str(number))]
        )
        fork.start()
        fork.join()
        if fork.exitcode:
            sys.exit(f"its process ended with {fork.exitcode}")


if __name__ == "__main__":
    main()
