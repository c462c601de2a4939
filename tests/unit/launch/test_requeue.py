"""The end of a job script, run by bash with shell scripts in place of srun and scontrol."""

import os

import pytest

from megatron_rl.launch.slurm import job_script
from tests.support.harness import ROOT, configure, run

# The trap only takes a note. If it exited, the first signal's echo could end the script before it sent the second.
WARNS_ITS_JOB = """#!/bin/bash
trap 'told=1' USR1
sleep 0.3
[[ $WARNS ]] || exit 3
for name in $WARNS; do kill -$name $PPID; done
for _ in {1..200}; do [[ $told ]] && break; sleep 0.05; done
[[ $told ]] || exit 4
[[ $SAVES ]] && sleep 0.1 && mkdir -p "$SAVES" && touch "$SAVES/state.zip"
exit 138
"""


@pytest.mark.parametrize(
    ("script", "warns", "saves", "requeued"),
    [
        ("submit", True, True, True),
        ("submit", True, False, False),
        ("submit", False, False, False),
        ("submit without requeue", True, True, False),
        ("own", True, False, True),
        ("own", False, False, False),
        ("torchrun.sbatch", True, False, True),
        ("ray.sbatch", True, False, True),
    ],
)
def test_a_job_script_requeues_only_after_the_time_limit_warning(tmp_path, script, warns, saves, requeued):
    result = run_script(tmp_path, script, "USR1" if warns else "", saves)
    assert result.returncode == (138 if warns else 3), result.stderr
    assert ("requeue 7" in (tmp_path / "calls").read_text()) == requeued
    assert ("Submit it again" in result.stdout) == (script == "submit without requeue")


@pytest.mark.parametrize("signals", ["TERM", "USR1 TERM"])
@pytest.mark.parametrize("script", ["submit", "own"])
def test_sigterm_to_a_job_script_saves_and_does_not_requeue(tmp_path, script, signals):
    """Like srun, its stand-in saves nothing if it gets SIGTERM itself."""
    result = run_script(tmp_path, script, signals, saves=True)
    assert result.returncode == 138, result.stderr
    assert (tmp_path / "run/checkpoints/step_000001/state.zip").exists()
    assert "requeue" not in (tmp_path / "calls").read_text()


def run_script(tmp_path, script, signals, saves):
    programs = {"srun": WARNS_ITS_JOB, "scontrol": f'#!/bin/sh\necho "$@" >>{tmp_path}/calls\n'}
    for name, text in programs.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()
    settings = {"trainer.output_dir": tmp_path / "run", "slurm.options.requeue": script == "submit"}
    scripts = {path.name: path.read_text() for path in ROOT.glob("scripts/*.sbatch")}
    scripts["own"] = "set -euo pipefail\nsrun train &\nsource scripts/requeue.sh"
    variables = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "node0",
        "SLURM_NNODES": "1",
        "WARNS": signals,
        "SAVES": str(tmp_path / "run/checkpoints/step_000001") if saves else "",
    }
    text = scripts.get(script) or job_script(configure("m", settings), tmp_path)
    return run(["bash", "-c", text], env=variables, cwd=ROOT)
