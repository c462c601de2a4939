"""Each guide's example runs as it is written, and ends as the page says.

A page's `bash` blocks are run in order, in this process. Each line of a `text` block must appear, in order, in the
output of the `bash` block before it. `sh` blocks need a GPU, Slurm or a download, so only their configs are loaded.
"""

import io
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

import pytest
import transformers

from megatron_rl.config import load_config
from tests.support.harness import ROOT, assert_same_weights, command, read_rows
from tests.support.references import stored_tensors

pytestmark = pytest.mark.long
GUIDES = ROOT / "docs/guides"
HEREDOC_OR_LINE = re.compile(r"cat > (\S+) <<'EOF'\n(.*?\n)EOF\n|((?:\\\n|[^\n])+)\n", re.DOTALL)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Follows a guide in an empty folder with the hub offline, and returns all that its commands printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty-hub-cache"))

    def python(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        with redirect_stdout(io.StringIO()) as output:
            runpy.run_path(script, run_name="__main__")
        return subprocess.CompletedProcess(script, 0, output.getvalue(), "")

    def run_block(block):
        output = ""
        for name, content, line in HEREDOC_OR_LINE.findall(block):
            if name:
                Path(name).write_text(content)
                continue
            program, *arguments = words(line)
            result = {"megatron-rl": command, "python": python}[program](*arguments)
            promised = re.search(r"# exits with (\d)", line)
            assert result.returncode == (int(promised[1]) if promised else 0), (line, result.stdout, result.stderr)
            output += result.stdout + result.stderr
        return output

    def follow_guide(name):
        outputs = []
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", (GUIDES / name).read_text(), re.S | re.M):
            if language == "bash":
                outputs.append(run_block(block))
            elif language == "text":
                assert re.search(".*".join(map(re.escape, block.splitlines())), outputs[-1], re.S), outputs[-1]
            elif language == "sh":
                load_configs_of(block)
        return "".join(outputs)

    return follow_guide


def words(line):
    return shlex.split(line.replace("\\\n", ""), comments=True)


def load_configs_of(block):
    for _, _, line in HEREDOC_OR_LINE.findall(block):
        program, *arguments = words(line)
        if program == "megatron-rl" and arguments[0] in ("train", "submit", "doctor"):
            load_config(arguments[1], [word for word in arguments[2:] if "=" in word])


def metric(run, name):
    return [row[name] for row in read_rows(Path("runs", run, "metrics.jsonl")) if name in row]


def test_every_guide_has_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    followed = re.findall(r'follow\("([\w-]+\.md)"\)', tests)
    assert sorted(followed) == sorted(page.name for page in GUIDES.glob("*.md"))


def test_train_on_my_data(follow):
    follow("train-on-my-data.md")
    assert metric("my-data", "rollout/samples") == [32] * 3
    assert fmean(metric("my-data", "reward/mean")) < 0.15
    evaluations = sorted(Path("runs/my-data/eval").iterdir())
    assert [folder.name for folder in evaluations] == ["step_000000", "step_000003"]
    assert "Dee has 6 nuts" in json.dumps(read_rows(evaluations[-1] / "responses.jsonl"))
    assert Path("runs/my-data/checkpoints/step_000003").is_dir()
    _, loading = transformers.AutoModelForCausalLM.from_pretrained("runs/my-data/hf", output_loading_info=True)
    assert not any(loading.values())


def test_write_a_reward(follow):
    follow("write-a-reward.md")
    rewards = metric("my-reward", "reward/mean")
    assert rewards[0] < 0.1 and rewards[-1] > 0.3
    assert metric("my-reward", "reward/parts/bare_number") == pytest.approx(rewards)
    [combined] = re.findall(r"```yaml\n(.*?)```", (GUIDES / "write-a-reward.md").read_text(), re.S)
    Path("combined.yaml").write_text(f"base: config.yaml\n{combined}")
    assert [part.weight for part in load_config("combined.yaml").reward.plus] == [0.2, 0.1]


def saved_episodes(folder):
    """Each saved episode of a run, with its text as the model saw it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "hf")
    rows = [row for file in sorted((folder / "rollouts").iterdir()) for row in read_rows(file)]
    return [row | {"text": tokenizer.decode(row["response_ids"])} for row in rows]


def test_add_tools(follow, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # As activating .venv does.
    follow("add-tools.md")
    for run, stage in (("shop", "2-rl"), ("shop-mcp", "1-rl")):
        texts = [episode["text"] for episode in saved_episodes(Path("runs", run, "stages", stage))]
        call = r'^<tool_call>{"name": "stock", "arguments": {"item": "(figs|jam)"}}</tool_call>'
        results = re.findall(call + r"<\|end\|><\|tool\|>(.*?)<\|end\|>", "\n".join(texts), re.M)
        assert set(results) == {("figs", "31"), ("jam", "8")}
        assert fmean(metric(run, "rollout/tool_calls")) > 0.8
        assert fmean(metric(run, "rollout/tool_errors")) < 0.3
        assert fmean(metric(run, "reward/mean")) > 0.6


def test_write_an_environment(follow):
    follow("write-an-environment.md")
    closed = re.findall(r"secret (\d), guesses (\d)\n", Path("games.log").read_text())
    episodes = saved_episodes(Path("runs/guessing"))
    assert len(closed) == len(episodes) == 32
    assert max(int(guesses) for _, guesses in closed) == 4  # One process heard all of an episode's turns.
    won = [episode["text"] for episode in episodes if episode["reward"] == 1]
    assert 0 < len(won) < 32
    hints = [(*hint, text[-1]) for text in won for hint in re.findall(r"(\d)<\|end\|><\|user\|>(\w+)", text)]
    assert hints and all(hint == ("higher" if guess < secret else "lower") for guess, hint, secret in hints)
    assert {text[-1] for text in won} <= {secret for secret, _ in closed}


def test_train_an_agent(follow):
    follow("train-an-agent.md")
    episodes = saved_episodes(Path("runs/my-agent/stages/2-rl"))
    call = r'{"a": (\d+), "b": (\d+)}}</tool_call><\|end\|><\|tool\|>(\d+)'
    products = [found for episode in episodes for found in re.findall(call, episode["text"])]
    assert len(products) > 16 and all(int(a) * int(b) == int(result) for a, b, result in products)
    assert fmean(metric("my-agent", "reward/mean")) > 0.5
    assert fmean(metric("my-agent", "rollout/turns")) > 1.7
    assert metric("my-agent", "rollout/sequences") == [1, 1]
    assert max(metric("my-agent", "mismatch/kl")) < 1e-7


def test_use_a_verifiers_environment(follow, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))  # Loading the taskset adds its folder.
    follow("use-a-verifiers-environment.md")
    rewards = metric("digits", "reward/mean")
    assert rewards[0] < 0.1 and rewards[-1] > 0.3
    assert metric("digits", "reward/share_of_digits") == pytest.approx(rewards)
    before, after = metric("digits", "eval/reward")
    assert before < after


def test_move_to_one_gpu(follow):
    follow("move-to-one-gpu.md")
    assert metric("trial", "step") == [1, 2]
    assert max(metric("trial", "mismatch/kl")) < 2e-3
    trial = load_config("runs/trial/config.yaml")
    assert (trial.algorithm.name, trial.router.replay) == ("grpo", "rollout")


def test_go_to_a_slurm_cluster(follow):
    _, shebang, script = follow("go-to-a-slurm-cluster.md").partition("#!/bin/bash\n")
    assert shebang and "--nnodes=2 --nproc-per-node=8" in script
    assert "export HF_HUB_OFFLINE=1" in script and "scontrol requeue" in script
    assert "# This dry run did not check" in script
    assert not Path("runs").exists()


def test_resume_and_change_a_run(follow):
    follow("resume-and-change-a-run.md")
    assert metric("my-run", "step") == [1, 2, 3, 4, 5, 6]
    assert metric("my-run", "train/lr") == pytest.approx([3e-3] * 4 + [1e-3] * 2)
    assert load_config("runs/my-run/config.yaml").rollout.group_size == 8
    folders = ["runs/my-run/hf", "runs/my-run/hf-step-4", "step-4-model"]
    final, earlier, exported = (stored_tensors(Path(folder)) for folder in folders)
    assert_same_weights(exported, earlier)
    assert any(not tensor.equal(earlier[name]) for name, tensor in final.items())
    assert metric("branch", "step") == [1, 2]
    assert metric("branch", "rollout/samples") == [8, 8]


def test_find_out_why_reward_is_flat(follow):
    follow("find-out-why-reward-is-flat.md")
    assert metric("flat", "reward/mean") == metric("flat", "train/grad_norm") == [0] * 5
    assert fmean(metric("flat", "rollout/truncated")) > 0.9
    rewards = metric("fixed", "reward/mean")
    assert rewards[0] < 0.1 and rewards[-1] > 0.3
    assert min(metric("fixed", "train/zero_advantage")) < 0.5
    assert fmean(metric("fixed", "train/grad_norm")) > 0
    assert metric("fixed", "reward/parts/math")[-1] < metric("fixed", "reward/parts/digits")[-1]
    flat, both = (Path(name).read_text() for name in ("runs/flat/report.html", "both.html"))
    for phrase in ("Responses are cut off", "Rewards tie", "it was cut off, so it gets reward.truncated"):
        assert phrase in flat
    for phrase in (
        "<td>reward.truncated</td>",
        "partial_credit.py:digits, weight: 1.0}]",
        'data-name="digits"',
        'data-name="math"',
    ):
        assert phrase in both
