"""What a run prints: progress, control characters, and a log or a terminal that fails."""

import fcntl
import json
import os
import pty
import re
import signal
import termios
from contextlib import suppress
from functools import partial

import pytest
import yaml

from megatron_rl.checkpoints.store import open_checkpoint
from megatron_rl.config.loading import dump_yaml
from megatron_rl.tracking.health import config_warnings
from megatron_rl.trainer.job import train
from megatron_rl.utils.errors import reporting_errors
from megatron_rl.utils.escapes import json_line, printable
from tests.support.forked import forked
from tests.support.harness import (
    BASE_CONFIG,
    REWARDS,
    TRAIN,
    as_overrides,
    command,
    configure,
    read_rows,
    run,
    wait_until,
    write_rows,
)
from tests.support.network import enter_loopback

DENSE = "llama_linear_rope"
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b\r\u202e"
SPELLED = r"\x1b]0;title\x07\x1b[2J\x9b\r\u202e"


def test_only_control_characters_are_spelled_out():
    assert printable(f"a{ESCAPES}\ud83d") == rf"a{SPELLED}\ud83d"
    assert printable("é\t答 \\x [b]\n👩‍🔬\r\n") == "é\t答 \\x [b]\n👩‍🔬\n"


def test_json_lines_and_yaml_keep_every_character_and_stay_on_their_lines():
    text = f"答 {ESCAPES}\x85\u2028\n"
    line, settings = json_line({"text": text}), dump_yaml({"text": text})
    assert json.loads(line) == yaml.safe_load(settings) == {"text": text}
    assert ("答" in line, line[:-1].isprintable(), len(settings.splitlines())) == (True, True, 1)


def test_escapes_in_data_and_errors_never_reach_the_terminal(tiny_model, settings, tmp_path):
    row = {"prompt": f"say {ESCAPES}", "answer": 1, "data_source": ESCAPES, "response": ESCAPES}
    rows = write_rows(tmp_path / "hostile.jsonl", [row])
    broken = write_rows(tmp_path / f"{ESCAPES}.jsonl", [row, {ESCAPES: 1}])
    job = settings | {"model.path": tiny_model(DENSE), "data.train": rows}
    for arguments in (
        ["train", BASE_CONFIG, *as_overrides(job | {"reward.name": f"{REWARDS}:raises_with_the_prompt"})],
        ["eval", BASE_CONFIG, *as_overrides(job | {"data.eval": rows, "trainer.output_dir": tmp_path / "other"})],
        ["data", "check", broken],
        ["data", "check", broken, "data.skip_bad_rows=true"],
    ):
        result = command(*arguments)
        screen = result.stdout + result.stderr
        assert r"\x1b]0;title" in screen, screen
        assert not set(screen) & set("\x1b\x07\x9b\r\u202e"), screen


def test_what_a_reward_prints_is_spelled_out_too(tmp_path, capfd):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "response": ESCAPES}])
    assert command("score", rows, "--reward", f"{REWARDS}:prints_its_work").returncode == 0
    assert f"grading {SPELLED}" in capfd.readouterr().err


def test_a_backslash_that_was_meant_as_a_line_break_is_pointed_out():
    for stop, count in (("\\nUser:", 1), ("\nUser:", 0), ("\\neq", 0)):
        assert len(list(config_warnings(configure("m", {"rollout.stop": [stop]})))) == count


def test_a_long_step_shows_its_progress_in_a_log(trained, monkeypatch, capsys):
    monkeypatch.setattr("megatron_rl.tracking.display.QUIET_SECONDS", 0.02)
    trained({"reward.name": f"{REWARDS}:takes_a_moment", "trainer.steps": 1, "rollout.max_new_tokens": 100})
    screen = capsys.readouterr().out
    assert re.search(r"^  rollout for 0:00:\d\d: \d of 8 responses$", screen, re.M), screen
    assert re.search(r"^  rollout for 0:00:\d\d: 1 of 2 groups graded$", screen, re.M), screen


@pytest.mark.long
def test_a_log_on_a_full_disk_costs_the_run_nothing(tiny_model, settings, tmp_path):
    changes = {"model.path": tiny_model(DENSE), "reward.name": f"{REWARDS}:prints_its_work"}
    changes["stages"] = [{"name": "first"}, {"name": "choose", "select": {"responses": 2}}]  # It prints a table.
    job = [*TRAIN, BASE_CONFIG, *as_overrides(settings | changes)]
    result = run(["bash", "-c", 'exec "$@" >/dev/full 2>&1', "-", *job], env={"PYTHONUNBUFFERED": ""})
    assert result.returncode == 0
    assert [row["reward/failed"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [0, 0]
    assert (tmp_path / "run/hf/model.safetensors").exists()


def train_in_terminal(config, terminal, under_nohup, rank):
    """As a shell's job, which leads its own session and has `terminal` as its controlling terminal."""
    enter_loopback()
    os.setsid()
    descriptor = os.open(terminal, os.O_RDWR)
    fcntl.ioctl(descriptor, termios.TIOCSCTTY, 0)
    for standard in (1, 2):
        os.dup2(descriptor, standard)
    signal.signal(signal.SIGHUP, signal.SIG_IGN if under_nohup else signal.SIG_DFL)
    with reporting_errors():
        train(config)


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["auto", "ray"])
def test_a_closed_terminal_saves_the_run(tiny_model, settings, tmp_path, launcher):
    changes = {"reward.name": f"{REWARDS}:stalls_in_second_step", "launcher.name": launcher}
    screen, terminal = pty.openpty()
    config = configure(tiny_model(DENSE), settings | changes)
    with forked(partial(train_in_terminal, config, os.ttyname(terminal), False), 1) as [process]:
        os.set_blocking(screen, False)
        wait_until(lambda: drained(screen) and (tmp_path / "flag").exists())
        os.close(screen)
        os.killpg(process.pid, signal.SIGHUP)  # A shell passes the hang-up on to all of a job's processes.
        process.join(120)
        assert process.exitcode == 128 + signal.SIGHUP
    os.close(terminal)
    assert open_checkpoint(tmp_path / "run/checkpoints/step_000001").header.step == 1


@pytest.mark.long
def test_under_nohup_the_run_outlasts_its_terminal(tiny_model, settings, tmp_path):
    screen, terminal = pty.openpty()
    config = configure(tiny_model(DENSE), settings | {"reward.name": f"{REWARDS}:takes_a_moment", "trainer.steps": 3})
    metrics = tmp_path / "run/metrics.jsonl"
    with forked(partial(train_in_terminal, config, os.ttyname(terminal), True), 1) as [process]:
        os.set_blocking(screen, False)
        wait_until(lambda: drained(screen) and metrics.exists() and metrics.read_text())
        os.close(screen)
        assert len(read_rows(metrics)) < 3
        process.join(120)
        assert (process.exitcode, len(read_rows(metrics))) == (0, 3)
    os.close(terminal)


def drained(screen):
    """Reads what has been printed, since a full terminal would block the run."""
    with suppress(BlockingIOError):
        os.read(screen, 1 << 16)
    return True
