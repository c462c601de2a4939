"""Writes the HTML report.

All text in the page is escaped. Its Content Security Policy lets only our two scripts run, and nothing load.
"""

import base64
import hashlib
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from megatron_rl.tools.report import charts
from megatron_rl.tools.report.causes import causes
from megatron_rl.tools.report.history import History, read_histories
from megatron_rl.tools.report.samples import evaluation_samples, training_samples, verdict
from megatron_rl.tools.report.splits import splits
from megatron_rl.tools.report.tables import differences, results
from moe.durable import replacing
from moe.errors import InputError

_SIGNATURE = b'<meta name="generator" content="megatron-rl">'
_SAMPLE_CHARACTERS = 4_000_000
"""About how much of the page goes to training samples, and again to evaluation samples. The runs share it."""


def write_page(folders: Sequence[Path], output: str) -> Path:
    """Writes the report and returns its path. `output` is a str, since a Path drops the final slash of a new folder."""
    if not folders:
        raise InputError("name at least one run folder")
    path = Path(output).expanduser().absolute()
    try:
        runs = read_histories(folders)
        if output.endswith("/") or path.is_dir():
            path /= "report.html"
        _require_replaceable(path)
        page = _render(runs).encode(errors="replace")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path.resolve()) as file:
            file.write(page)
    except OSError as error:
        raise InputError(f"cannot make the report {path}: {error}") from None
    return path


def _require_replaceable(output: Path) -> None:
    """Raises if something other than an earlier report or an empty file is at this path."""
    if output.is_file():
        with output.open("rb") as file:
            start = file.read(1024)
        if not start or _SIGNATURE in start:
            return
    if output.exists(follow_symlinks=False):
        raise InputError(f"{output} exists and is no report, so it is left alone. Choose another name")


def _render(runs: Sequence[History]) -> str:
    scripts = [get_plotlyjs(), _read_asset("page.js")]
    characters = _SAMPLE_CHARACTERS // len(runs)
    selections = [(training_samples(run, characters), evaluation_samples(run, characters)) for run in runs]
    groups = [(number, group) for number, both in enumerate(selections) for each in both for group in each.groups]
    groups.sort(key=lambda pair: (-pair[1].step, pair[1].phase == "evaluation"))
    loader = jinja2.FunctionLoader(_read_asset)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": _number, "setting": _setting, "verdict": verdict}
    return environment.get_template("page.html").render(
        runs=runs,
        causes=[(number, cause) for number, run in enumerate(runs) for cause in causes(run)],
        results=results(runs),
        differences=differences(runs),
        splits=splits(runs),
        charts=charts,
        selections=selections,
        groups=groups,
        sources=sorted({source for _, group in groups for source in group.sources}),
        style=_read_asset("page.css"),
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
        made=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
    )


def _read_asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _setting(value: object) -> str:
    """A config value on one line, much as YAML has it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_setting(each)}" for key, each in value.items() if each is not None) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_setting, value)) + "]"
    return "unset" if value is None else str(value)


def _number(value: object, spec: str = ".3g") -> str:
    if value is None:
        return "not finite"
    return format(value, spec) if isinstance(value, int | float) else str(value)
