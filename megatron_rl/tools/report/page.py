"""Writes the HTML report.

All text in the page is escaped. Its Content Security Policy lets only our two scripts run, and nothing load.
"""

import base64
import hashlib
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from more_itertools import all_equal
from plotly.offline import get_plotlyjs

from megatron_rl.tools.report import charts
from megatron_rl.tools.report.history import History, read_histories
from moe.durable import replacing
from moe.errors import InputError

_SIGNATURE = b'<meta name="generator" content="megatron-rl">'
_DRAW_SCRIPT = """
for (const data of document.querySelectorAll("script[type='application/json']")) {
  const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  const config = {responsive: true, displaylogo: false, modeBarButtons};
  Plotly.newPlot(data.previousElementSibling, {...JSON.parse(data.textContent), config});
}
"""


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
    scripts = [get_plotlyjs(), _DRAW_SCRIPT]
    hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": _number, "first_and_last": _first_and_last}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    made = datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z")
    return template.render(
        runs=runs, charts=charts, differences=_differences(runs), scripts=scripts, hashes=hashes, made=made
    )


def _differences(runs: Sequence[History]) -> dict[str, list[Any]]:
    """Each run's value of each config key on which the runs differ."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "trainer.output_dir")
    values = {key: [run.settings.get(key) for run in runs] for key in keys}
    return {key: per_run for key, per_run in values.items() if not all_equal(per_run)}


def _number(value: object, spec: str = ".3g") -> str:
    if value is None:
        return "not finite"
    return format(value, spec) if isinstance(value, int | float) else str(value)


def _first_and_last(series: dict[int, float | None], spec: str = ".3g") -> str:
    """Formats a series as "first → last", or as its only value."""
    values = list(series.values())
    return " → ".join(_number(value, spec) for value in values[:1] + values[1:][-1:])
