"""Whole runs of models that recite one reply: where it ends, and what the graders and the environment see of it."""

import json

import numpy as np
import pytest

from megatron_rl.data.problems import Problem
from megatron_rl.data.prompts import Prompt
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.rewards.probability import ProbabilityReward
from megatron_rl.trainer.job import train
from moe.errors import InputError
from moe.opening import open_model
from tests.support.chat_formats import ANALYSIS, FINAL, GLM_STOPS, HARMONY, NEXT_MESSAGE, glm
from tests.support.harness import configure, read_rows, write_rows
from tests.support.spelling import END, END_OF_TURN, template, write_reciting_model, write_tokenizer

TAGS = ["[THINK]", "[/THINK]", "<answer>", "</answer>"]
PREFILL = {"data.prefill": "<think>Well,"}
ECHO = """
class Echo:
    def reset(self, row): pass
    def step(self, text): return "Go", float(text == {expected!r}), False
"""


@pytest.fixture
def run(tmp_path):
    """Trains for a step. Returns the first response of the rollout, and that of the evaluation before it."""

    def run_with(settings):
        rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "answer": 7}])
        paths = {"data.train": rows, "data.eval": rows, "trainer.output_dir": tmp_path / "run"}
        rollout = {"prompts": 1, "group_size": 2, "max_new_tokens": 80, "save": True}
        train(configure(tmp_path / "model", paths | {"rollout": rollout, "trainer.steps": 1} | settings))
        evaluation = min((tmp_path / "run/eval").glob("*/responses.jsonl"))
        return read_rows(tmp_path / "run/rollouts/step_000001.jsonl")[0], read_rows(evaluation)[0]

    return run_with


@pytest.mark.long
def test_a_prefilled_response_is_graded_up_to_its_stop_string(run, tmp_path):
    recital = [",", " not 9", "[/THINK]", "<answer>", "7", "</ans", "wer>.", " <answer>9</answer>", END_OF_TURN]
    reference = write_reciting_model(tmp_path / "model", recital, TAGS[:3])
    sample, evaluated = run(PREFILL | {"rollout.stop": "</answer>", "reward.name": "math", "reward.plus": "format"})
    assert sample["prompt"].endswith("assistant:[THINK]Well,")
    assert sample["response_ids"] == reference.encode("".join(recital[1:7])).ids
    for row, reward in ((sample, 2), (evaluated, 1)):
        assert row["response"] == "<think>Well, not 9</think><answer>7</answer>."
        assert (row["reward"], row["truncated"]) == (reward, False)


@pytest.mark.long
@pytest.mark.parametrize(
    ("stop", "turn", "closing"), [([], "<think>hm</think>7!", ""), ("7", "<think>hm</think>7", END_OF_TURN)]
)
def test_a_base_models_turns_end_and_each_shows_its_thinking(run, tmp_path, stop, turn, closing):
    recital = ["[THINK]", "hm", "[/THINK]", "7", "!", END_OF_TURN, "more", END]
    reference = write_reciting_model(
        tmp_path / "model", recital, TAGS, eos_token=END, chat_template=template("[THINK]")
    )
    (tmp_path / "echo.py").write_text(ECHO.format(expected=turn))
    environment = {"name": f"{tmp_path}/echo.py:Echo", "max_turns": 2}
    sample, evaluated = run({"rollout.stop": stop, "environment": environment, "reward.name": "environment"})
    observed = np.array(sample["response_ids"])[np.equal(sample["sampled"], 0)]
    assert observed.tolist() == reference.encode(f"{closing};<|turn|>user:Go<|over|>;<|turn|>assistant:[THINK]").ids
    assert (sample["reward"], sample["truncated"], evaluated["response"]) == (2, False, turn)


@pytest.mark.long
def test_a_stop_string_that_begins_the_next_turn_is_not_graded(run, tmp_path):
    write_reciting_model(tmp_path / "model", [":", "7", "\nQ", "2:", END_OF_TURN])
    for row in run({"rollout.stop": "\nQ2:", "reward.name": "math"}):
        assert (row["response"], row["reward"]) == ("7", 1)


@pytest.mark.long
@pytest.mark.parametrize(("last", "before"), [(END, "<|turn|>"), ("<|turn|>", "")])
def test_a_template_without_an_end_of_turn_keeps_the_next_turns_token(run, tmp_path, last, before):
    """As Ling's, whose chat model ends a reply with its end of text."""
    turns = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}{% endfor %}"
    chat_template = turns + "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
    reference = write_reciting_model(tmp_path / "model", [":", "7", last], eos_token=END, chat_template=chat_template)
    (tmp_path / "echo.py").write_text(ECHO.format(expected="7"))
    sample, _ = run({"environment": {"name": f"{tmp_path}/echo.py:Echo", "max_turns": 2}, "reward.name": "environment"})
    assert sample["response_ids"] == reference.encode(f"7{last}{before}user:Go<|turn|>assistant:7{last}").ids


@pytest.fixture
def harmony_model(tmp_path):
    """It reasons its way to 9, and answers 7. A recital cannot repeat a token, so each header is one."""
    headers = [ANALYSIS, f"<|start|>assistant{FINAL}"]
    recital = ["t", headers[0], r"\boxed{9}", "<|end|>", headers[1], r"\boxed{7}", "<|return|>"]
    return write_reciting_model(tmp_path / "model", recital, **HARMONY)


@pytest.mark.long
def test_only_the_final_channel_is_graded(run, harmony_model):
    sample, evaluated = run({"reward.name": "math", "evaluation.max_new_tokens": 3})
    assert (sample["response"], sample["reward"]) == (r"<think>\boxed{9}</think>\boxed{7}", 1)
    assert (evaluated["response"], evaluated["extracted"], evaluated["truncated"]) == (r"<think>\boxed{9}", None, True)


@pytest.mark.long
def test_an_episode_in_harmony_goes_on_after_its_end_token(run, tmp_path, harmony_model):
    turn = r"<think>\boxed{9}</think>\boxed{7}"
    (tmp_path / "echo.py").write_text(ECHO.format(expected=turn))
    sample, _ = run({"environment": {"name": f"{tmp_path}/echo.py:Echo", "max_turns": 2}, "reward.name": "environment"})
    observed = np.array(sample["response_ids"])[np.equal(sample["sampled"], 0)]
    assert observed.tolist() == harmony_model.encode(f"<|start|>user<|message|>Go{NEXT_MESSAGE}").ids
    assert (sample["response"], sample["reward"]) == (f"{turn}\n\nuser: Go\n\n{turn}", 2)


@pytest.mark.long
@pytest.mark.parametrize(("last", "before"), [("<|user|>", ""), (END, "<|user|>")])
def test_glms_next_turn_begins_with_its_role_once(run, tmp_path, last, before):
    settings = glm(opens_thinking=True)
    del settings["plain"]
    reference = write_reciting_model(tmp_path / "model", ["<think>", "a", "</think>", "7", last], **settings)
    stops = {"eos_token_id": [reference.token_to_id(text) for text in GLM_STOPS]}
    (tmp_path / "model/generation_config.json").write_text(json.dumps(stops))
    (tmp_path / "echo.py").write_text(ECHO.format(expected="<think>a</think>7"))
    sample, _ = run({"environment": {"name": f"{tmp_path}/echo.py:Echo", "max_turns": 2}, "reward.name": "environment"})
    turn = f"a</think>7{last}"
    assert sample["response_ids"] == reference.encode(f"{turn}{before}Go<|assistant|><think>{turn}").ids
    assert sample["reward"] == 2


@pytest.mark.long
def test_a_run_keeps_its_templates_variables(run, harmony_model):
    sample, _ = run({"data.chat_template_kwargs": {"reasoning_effort": "low"}})
    assert " low<|end|>" in sample["prompt"]
    with pytest.raises(InputError, match=r"data\.chat_template_kwargs"):
        run({"data.chat_template_kwargs": {"reasoning_effort": "high"}, "trainer.steps": 2})


def test_an_environment_refuses_a_prefill(run, tmp_path):
    write_reciting_model(tmp_path / "model", [",", END_OF_TURN])
    with pytest.raises(InputError, match=r"line 1: .* prefilled assistant turn, .* environment\.name"):
        run(PREFILL | {"environment.name": "python"})


def test_an_empty_stop_string_is_refused():
    with pytest.raises(InputError, match=r"rollout\.stop"):
        configure("model", {"rollout.stop": ["a", ""]})


@pytest.mark.parametrize(
    ("opening", "prefill"), [("", None), ("[THINK]", None), ("[THINK]", "a"), ("", "<think>ab</think><answer> ")]
)
def test_rlpr_feeds_the_reasoning_once_and_in_the_models_own_tokens(tmp_path, opening, prefill):
    reference = write_tokenizer(tmp_path, special=TAGS, chat_template=template(opening))
    tokenizer = Tokenizer(open_model(tmp_path), True, False)
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": prefill}]
    problem = Problem("row", messages if prefill else messages[:1], ["7"], {})
    fed = []

    def log_probs(samples):
        fed.extend([*each.prompt_ids.tolist(), *each.response_ids.tolist()] for each in samples)
        return [np.zeros(1)] * len(samples)

    config = configure("model", {"reward.name": "rlpr", "reward.rlpr.debias": False}).reward
    prompt = Prompt(problem, tokenizer.encode([problem])[0])
    ProbabilityReward(config, tokenizer, log_probs, 512).measure([(prompt, "<think>ab</think><answer> 9 </answer>")])
    assert fed == [reference.encode("<|turn|>user:Q<|over|>;<|turn|>assistant:[THINK]ab[/THINK]<answer> 7").ids]
