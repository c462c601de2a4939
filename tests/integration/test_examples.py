"""Each project in examples/ trains from a copy of its folder, with no network, and does what it is there to show."""

import ast
import re
import shutil
import sys
from statistics import fmean

import pytest

from tests.integration.test_guides import GUIDES, HEREDOC_OR_LINE, load_configs_of
from tests.support.forked import forked_cli
from tests.support.harness import ROOT, read_rows
from tests.support.references import stored_tensors

EXAMPLES = ROOT / "examples"
GUIDE_OF = {
    "agent": "train-an-agent.md",
    "distillation": "distil-from-a-teacher.md",
    "lora": "train-with-lora.md",
    "reward": "write-a-reward.md",
    "tools": "add-tools.md",
}


@pytest.fixture
def train(tmp_path):
    """Trains a copy of an example, and returns its run folder."""

    def train_copy(name, *overrides):
        ignored = shutil.ignore_patterns("runs", "__pycache__")
        folder = shutil.copytree(EXAMPLES / name, tmp_path / name, ignore=ignored)
        before = {path.name for path in folder.iterdir()}
        result = forked_cli("train", "config.yaml", *overrides, cwd=folder)
        assert result.returncode == 0, result.stderr
        assert "Warning: data." not in result.stdout + result.stderr
        assert {path.name for path in folder.iterdir()} - before - {"__pycache__"} == {"runs"}
        [run] = (folder / "runs").iterdir()
        assert f"runs/{run.name}/" in (folder / "README.md").read_text()
        return run

    return train_copy


def metric(run, name):
    return [row[name] for row in read_rows(run / "metrics.jsonl") if name in row]


def saved_episodes(stage):
    return [row for file in (stage / "rollouts").iterdir() for row in read_rows(file)]


def assert_rewards_give_a_gradient(run):
    assert max(metric(run, "train/zero_advantage")) < 1
    assert min(metric(run, "train/grad_norm")) > 0
    assert not any(metric(run, "reward/failed"))


def test_every_example_is_in_the_index_and_its_guide_points_to_it():
    assert sorted(path.parent.name for path in EXAMPLES.glob("*/config.yaml")) == sorted(GUIDE_OF)
    for name, guide in GUIDE_OF.items():
        assert f"]({name})" in (EXAMPLES / "README.md").read_text()
        assert f"](../../examples/{name})" in (GUIDES / guide).read_text()


@pytest.mark.parametrize("name", ["lora", "reward"])
def test_a_guide_that_builds_its_example_shows_the_same_files(name):
    shown = {file: text for file, text, _ in HEREDOC_OR_LINE.findall((GUIDES / GUIDE_OF[name]).read_text())}
    for path in (EXAMPLES / name).glob("*.*"):
        assert path.name == "README.md" or shown[path.name] == path.read_text(), path


@pytest.mark.parametrize("name", GUIDE_OF)
def test_the_commands_in_an_examples_page_have_valid_settings(name, monkeypatch):
    monkeypatch.chdir(EXAMPLES / name)
    for block in re.findall(r"^```sh\n(.*?)^```", (EXAMPLES / name / "README.md").read_text(), re.S | re.M):
        load_configs_of(block)


def test_the_examples_import_only_what_the_base_install_has():
    nodes = [node for path in EXAMPLES.glob("*/*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"aiohttp"}


@pytest.mark.long
def test_the_reward_example_trains_on_its_own_function(train):
    run = train("reward", "trainer.steps=3")
    assert metric(run, "reward/parts/bare_number") == pytest.approx(metric(run, "reward/mean"))
    assert_rewards_give_a_gradient(run)


@pytest.mark.long
def test_the_lora_example_trains_an_adapter(train):
    run = train("lora", "trainer.steps=2")
    assert_rewards_give_a_gradient(run)
    updates = [tensor for name, tensor in stored_tensors(run / "adapter").items() if "lora_B" in name]
    assert any(tensor.any() for tensor in updates)  # They start as zeros.


@pytest.mark.long
def test_the_tools_example_calls_both_tools(train):
    run = train("tools", "stages.format.trainer.steps=22", "stages.rl.trainer.steps=1") / "stages/2-rl"
    assert_rewards_give_a_gradient(run)
    texts = "\n".join(episode["response"] for episode in saved_episodes(run))
    results = re.findall(r'"(count|find)", "arguments": {"fruit": "fig"}}</tool_call>\D*(\d+)', texts)
    assert set(results) == {("count", "31"), ("find", "5")}
    assert fmean(metric(run, "rollout/tool_calls")) > 0.7


@pytest.mark.long
def test_the_agent_example_plays_its_game(train):
    run = train("agent", "stages.format.trainer.steps=12", "stages.rl.trainer.steps=1") / "stages/2-rl"
    assert_rewards_give_a_gradient(run)
    assert metric(run, "rollout/sequences") == [1]
    hints = set()
    for episode in saved_episodes(run):
        if game := re.fullmatch(r"(\d)\D*(higher|lower)\D*(\d)\D*", episode["response"]):
            secret = episode["row"]["secret"]
            assert game[2] == ("higher" if int(game[1]) < secret else "lower")
            assert episode["metrics"]["rollout/turns"] == 2
            assert episode["reward"] <= (int(game[3]) == secret)
            hints.add((game[2], episode["reward"]))
    assert hints == {("higher", 0), ("higher", 1), ("lower", 0), ("lower", 1)}


@pytest.mark.long
def test_the_distillation_example_brings_its_student_back_to_the_teacher(train):
    """The tiny model stands in for the real one, which takes a download and over a minute."""
    models = ["model.path=builtin:tiny-moe", "teacher.path=builtin:tiny-moe"]
    rates = ["stages.forget.optimizer.lr=1e-3", "stages.distil.optimizer.lr=5e-4"]
    run = train("distillation", *models, *rates) / "stages/2-distil"
    kl = metric(run, "teacher/kl")
    assert kl[-1] < 0.6 * kl[0]
    assert len(metric(run, "eval/accuracy")) == 2
