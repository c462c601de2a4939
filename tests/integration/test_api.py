"""The Python API. The scripts on its page in the manual are run as they stand."""

import importlib
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

import megatron_rl
from megatron_rl import InputError, Run
from tests.support import toy_rewards
from tests.support.harness import BASE_CONFIG, ROOT, assert_same_run, command, read_rows, run

[EXAMPLE] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)


@pytest.fixture
def config(tiny_model, settings):
    return megatron_rl.load_config(BASE_CONFIG, settings | {"model.path": tiny_model("qwen3_moe")})


def test_the_public_names():
    names = ["Config", "InputError", "Run", "TrainingError", "evaluate", "load_config", "train", "write_report"]
    assert megatron_rl.__all__ == names


def test_settings_give_the_config_that_the_same_yaml_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text(
        "model.path: m\ndata: {train: a.jsonl, instruction: 'null'}\noptimizer: {lr: 1e-6, betas: [0.5, 0.75], "
        "clip_grad: null}\nslurm.options: {contiguous: true}\nrollout.save: true\nstages: [{name: a}]"
    )
    keys = {"model.path": "m", "data": {"train": tmp_path / "a.jsonl", "instruction": "null"}, "rollout.save": True}
    keys |= {"optimizer.betas": (0.5, 0.75), "slurm.options": {"contiguous": True}, "stages": [{"name": "a"}]}
    config = megatron_rl.load_config(keys, {"optimizer": {"lr": 1e-6, "clip_grad": None}})
    assert config == megatron_rl.load_config("run.yaml") == megatron_rl.load_config(config)
    assert megatron_rl.load_config(config, {"stages.a.trainer.steps": 3}).stages[0].overrides["trainer"] == {"steps": 3}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optimizer.rate": 1}, "unknown key optimizer.rate"),
        ({"trainer.steps": -1}, "greater than or equal to 0"),
        ({"reward.name": lambda response, row: 0}, "by name at the top level of a .py file"),
        ({"trainer.val_only": True}, "Call evaluate instead"),
        (["trainer.steps=1"], "overrides should be a mapping"),
    ],
)
def test_mistakes_are_input_errors(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        megatron_rl.train("quickstart", overrides)


@pytest.mark.parametrize("error", [TimeoutError, SystemExit])
def test_a_callback_that_raises_stops_a_run_which_then_resumes(config, tmp_path, error):
    seen = []

    def stop_early(metrics):
        seen.append(metrics)
        raise error

    with pytest.raises(error):
        megatron_rl.train(config, {"reward.name": toy_rewards.low_numbers}, on_step=stop_early)
    stopped = Run(tmp_path / "run")
    assert (stopped.model, stopped.metrics) == (None, seen)
    with ThreadPoolExecutor() as other_thread:
        finished = other_thread.submit(megatron_rl.train, stopped.config, on_step=seen.append).result()
    assert (finished.model, [row["step"] for row in seen]) == (tmp_path / "run/hf", [1, 2])
    assert finished.metrics == seen == read_rows(tmp_path / "run/metrics.jsonl")
    assert_same_run(finished.folder, megatron_rl.train(config, {"trainer.output_dir": tmp_path / "whole"}).folder)


def test_a_run_with_stages_reports_its_own_steps_and_evaluate_repeats_its_last_figures(config, settings):
    seen, stages = [], [{"name": "a"}, {"name": "b"}]
    done = megatron_rl.train(config, {"stages": stages, "data.eval": settings["data.train"]}, on_step=seen.append)
    assert [(row["step"], row["stage"]) for row in seen] == [(0, "a"), (1, "a"), (2, "a"), (3, "b"), (4, "b")]
    assert seen == done.metrics
    assert megatron_rl.evaluate(done) == {name: value for name, value in seen[-1].items() if name.startswith("eval/")}


def test_a_mapping_can_have_a_base_and_be_evaluated(config, settings, tmp_path):
    changes = {"optimizer.lr": 0.5, "trainer.output_dir": tmp_path / "other"}
    assert megatron_rl.load_config({"base": "quickstart", **changes}) == megatron_rl.load_config("quickstart", changes)
    keys = {"base": BASE_CONFIG, "model.path": config.model.path, "data.eval": settings["data.train"]}
    keys |= settings | changes
    assert megatron_rl.evaluate(keys) == megatron_rl.evaluate(config, {"data.eval": settings["data.train"]})


def test_a_run_inside_a_run_is_refused_and_the_outer_one_goes_on(config, settings):
    def evaluate(_):
        with pytest.raises(InputError, match="already in a run"):
            megatron_rl.evaluate(config, {"data.eval": settings["data.train"]})

    assert megatron_rl.train(config, on_step=evaluate).model


def test_a_later_run_has_the_files_new_code(config, tmp_path):
    def zero_fraction(name, body):
        (path := tmp_path / "mine.py").write_text(f"def advantage(rewards, groups): return {body}")
        keys = {"algorithm.advantage": f"{path}:advantage", "trainer": {"steps": 1, "output_dir": tmp_path / name}}
        return megatron_rl.train(config, keys).metrics[-1]["train/zero_advantage"]

    assert [zero_fraction("a", "0 * rewards"), zero_fraction("b", "0 * rewards + 1")] == [1, 0]


SWEPT = """
import functools, logging
SCALE, TABLE, UNUSED, NOTHING = 1.0, {"a": [1]}, 0, float("nan")
@functools.cache
def helper(): return sum(each * SCALE for each in TABLE["a"])
def reward(response, row): return logging.getLogger(__name__).debug(__file__) or helper() + NOTHING + row.UNUSED
"""


@pytest.mark.parametrize(("name", "value"), [("SCALE", 100.0), ("TABLE", {"a": [2]}), ("UNUSED", 1)])
def test_a_setting_that_other_processes_would_not_see_is_refused(config, tmp_path, monkeypatch, name, value):
    (tmp_path / "swept.py").write_text(SWEPT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "swept", raising=False)
    setattr(swept := importlib.import_module("swept"), name, value)
    with nullcontext() if name == "UNUSED" else pytest.raises(InputError, match=f"reward uses {name}, which a fresh"):
        assert megatron_rl.load_config(config, {"reward.name": swept.reward}).reward.name.endswith("swept.py:reward")


def test_a_folder_that_holds_no_run_is_refused(tmp_path):
    with pytest.raises(InputError, match="is no run folder"):
        Run(tmp_path)


def test_the_version_is_the_packages():
    [version] = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert command("--version").stdout == f"megatron-rl {version}\n"


@pytest.mark.long
def test_the_manuals_script_trains_with_its_own_reward(tmp_path):
    (tmp_path / "mine.py").write_text(EXAMPLE)
    result = run([sys.executable, "mine.py"], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    rewards = [row["reward/mean"] for row in read_rows(tmp_path / "runs/digits/metrics.jsonl")]
    assert rewards[-1] > 3 * rewards[0]
    assert (tmp_path / "digits.html").exists()


@pytest.mark.long
def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    (tmp_path / "mine.py").write_text(EXAMPLE.replace('__name__ == "__main__"', "True"))
    result = run([sys.executable, "mine.py"], cwd=tmp_path)
    assert 'Put that call under `if __name__ == "__main__":`' in result.stderr
    assert not (tmp_path / "runs").exists()
