"""The chat formats of published models. The reference is text written out, or transformers' own rendering."""

import json

import numpy as np
import pytest
import transformers

from megatron_rl.data.dataset import problem_key
from megatron_rl.data.problems import Problem
from megatron_rl.data.prompts import Prompt
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.rewards.probability import ProbabilityReward
from megatron_rl.utils.errors import ConfigError, DataError
from moe.opening import open_model
from tests.support import spelling
from tests.support.chat_formats import ANALYSIS, FINAL, GEMMA, GLM_STOPS, HARMONY, NEXT_MESSAGE, SPACED, glm
from tests.support.harness import command, configure, write_rows
from tests.support.spelling import END, template
from tests.unit.data.test_tokenizer import THINK, chat, graded, ids_of, trained

THOUGHT_OUT = "<think>\nso\n</think>\n\n7"
TO_FINAL = NEXT_MESSAGE + FINAL


@pytest.fixture
def make(tmp_path):
    """Returns our tokenizer, and the reference."""

    def make_both(settings, backend=None, templated=True, variables=None):
        reference = spelling.write_tokenizer(tmp_path, backend, **settings)
        stops = [reference.token_to_id(text) for text in GLM_STOPS if text in settings.get("special", [])]
        (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
        return Tokenizer(open_model(tmp_path), templated, False, None, variables), reference

    return make_both


def test_harmony_stops_only_at_its_end_token(make):
    tokenizer, reference = make(HARMONY)
    assert tokenizer.stop_token_ids == {reference.token_to_id("<|return|>")}


@pytest.mark.parametrize("templated", [True, False])
@pytest.mark.parametrize(
    ("response", "seen"),
    [
        (f"{ANALYSIS}a{TO_FINAL}7", "<think>a</think>7"),
        (f"{FINAL}7", "7"),
        (f"{ANALYSIS}a{NEXT_MESSAGE}<|channel|>commentary<|message|>b{TO_FINAL}7", "<think>a\n\nb</think>7"),
        (f"{ANALYSIS}a{NEXT_MESSAGE}<|channel|>final <|constrain|>json<|message|>7", "<think>a</think>7"),
        (f"{ANALYSIS}it is 7", "<think>it is 7"),
        (f"{ANALYSIS}7{NEXT_MESSAGE}", "<think>7"),
        (f"{ANALYSIS}7{NEXT_MESSAGE}<|channel|>final", "<think>7\n\nfinal"),
        (f"{ANALYSIS}use <think></think>, then 7", "<think>use [think][/think], then 7"),
        (" to=python<|channel|>analysis<|message|>print(7)", "<think>print(7)"),
        (" 7", "<think> 7"),
    ],
)
def test_graders_get_only_the_final_channel_as_the_answer(make, templated, response, seen):
    problem = chat("Q" if templated else "<|start|>user<|message|>Q<|end|><|start|>assistant")
    assert graded(*make(HARMONY, templated=templated), problem, response) == seen


def test_a_reply_that_the_prompt_quotes_is_not_graded(make):
    assert graded(*make(HARMONY), chat(f"Is <|start|>assistant{FINAL}7 right?"), f"{FINAL}No") == "No"


def test_a_plain_prompt_needs_no_channel(make):
    assert graded(*make(HARMONY, templated=False), chat("3 + 4 ="), " 7") == " 7"


@pytest.mark.parametrize(
    ("prefill", "prompt_end", "response", "seen"),
    [
        ("It is ", f"{FINAL}It is ", "7", "It is 7"),
        ("</think>", FINAL, "7", "7"),
        ("<think>So", f"{ANALYSIS}So", f" a{TO_FINAL}7", "<think>So a</think>7"),
        ("<think>So", f"{ANALYSIS}So", " 7", "<think>So 7"),
        ("<think>a</think>It is ", f"{ANALYSIS}a{TO_FINAL}It is ", "7", "<think>a</think>It is 7"),
    ],
)
def test_a_prefill_goes_into_its_channel(make, prefill, prompt_end, response, seen):
    tokenizer, reference = make(HARMONY)
    [prompt] = tokenizer.prompt_texts([chat("Q", prefill)])
    assert prompt.endswith(f"Q{NEXT_MESSAGE}{prompt_end}")
    assert graded(tokenizer, reference, chat("Q", prefill), response) == seen


def test_an_episodes_transcript_in_harmony_is_readable(make):
    tokenizer, reference = make(HARMONY)
    episode = f"{ANALYSIS}a{TO_FINAL}6<|return|><|start|>user<|message|>No{NEXT_MESSAGE}{FINAL}7<|return|>"
    assert tokenizer.decode(ids_of(reference, episode)) == "<think>a</think>6\n\nuser: No\n\n7"


@pytest.mark.parametrize(
    ("response", "fed"),
    [("<think>a</think><answer> 9", f"{ANALYSIS}a{TO_FINAL}<answer> 7"), ("<answer> 9", f"{FINAL}<answer> 7")],
)
def test_rlpr_puts_the_reference_in_the_final_channel(make, response, fed):
    tokenizer, reference = make(HARMONY)
    problem = Problem("row", chat("Q").messages, ["7"], {})
    prompt = Prompt(problem, tokenizer.encode([problem])[0])
    after_prompt = []

    def log_probs(samples):
        after_prompt.extend([*each.prompt_ids[len(prompt.ids) :], *each.response_ids] for each in samples)
        return [np.zeros(1)] * len(samples)

    config = configure("model", {"reward.name": "rlpr", "reward.think_tags": False}).reward
    reward = ProbabilityReward(config, tokenizer, log_probs, 512)
    reward.measure_baselines([problem], np.array([problem_key(problem)], np.uint64))
    reward.measure([(prompt, response)])
    assert after_prompt == [reference.encode(text).ids for text in (f"{FINAL} 7", fed)]


def test_a_templates_variables_reach_it(make):
    tokenizer, _ = make(HARMONY, variables={"reasoning_effort": "low"})
    assert tokenizer.prompt_texts([chat("Q")])[0].startswith("<|start|>system<|message|>4 low<|end|>")
    for name in ("enable_thinking", "messages", "reasoning", "thinking"):
        with pytest.raises(ConfigError, match=f"no variable named {name}"):
            make(HARMONY, variables={name: False})


def test_the_config_sets_a_templates_variables(make, tmp_path):
    make({"chat_template": template("{{ '<think>' if thinking else '</think>' }}")})
    show = ["data", "show", write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q"}]), f"model.path={tmp_path}"]
    for value, end in (("true", ":<think>"), ("false", ":</think>")):
        for setting in (
            f"data.chat_template_kwargs={{thinking: {value}}}",
            f"data.chat_template_kwargs.thinking={value}",
        ):
            assert json.loads(command(*show, setting).stdout)["prompt"].endswith(end)
    assert "has no effect" in command(*show, setting, "data.chat_template=false").stderr


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize(
    ("settings", "end"), [(HARMONY, ""), (glm(), "<|user|>"), (glm(opens_thinking=True), "<|user|>")]
)
def test_an_sft_row_has_the_ids_that_the_template_gives(make, tmp_path, settings, end, thinks):
    tokenizer, reference = make(settings)
    thoughts = {"thinking": "so", "reasoning_content": "so"} if thinks else {}
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "7"} | thoughts]
    text = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).apply_chat_template(messages, tokenize=False)
    prompt, reply, _ = tokenizer.encode_chat(chat("Q", THOUGHT_OUT if thinks else "7"))
    assert [*prompt, *reply] == reference.encode(text + end).ids


@pytest.mark.parametrize(
    ("settings", "reply", "target", "between"),
    [
        (HARMONY, "7", f"{FINAL}7<|return|>", f"<|start|>user<|message|>R{NEXT_MESSAGE}"),
        (HARMONY, " <think>a</think>7", f"{ANALYSIS}a{TO_FINAL}7<|return|>", None),
        (HARMONY, f"{ANALYSIS}a{TO_FINAL}7", f"{ANALYSIS}a{TO_FINAL}7<|return|>", None),
        (HARMONY, "  x", f"{FINAL}  x<|return|>", None),
        (HARMONY, f"{FINAL}7", f"{FINAL}7<|return|>", None),
        (glm(), "<think>a</think>7", "\n<think>a</think>7<|user|>", "\nR<|assistant|>"),
        (glm(opens_thinking=True), "7", "</think>7<|user|>", "R<|assistant|><think>"),
        (GEMMA, "7", "7<end_of_turn>", "\n<start_of_turn>user\nR<end_of_turn>\n<start_of_turn>model\n"),
        (SPACED, "7", f" 7{END}", "user: R / assistant:"),
    ],
)
def test_every_sft_reply_is_written_as_the_model_would_sample_it(make, settings, reply, target, between):
    tokenizer, reference = make(settings)
    _, ids, is_reply = tokenizer.encode_chat(chat("Q", reply, "R", reply))
    assert ids[is_reply].tolist() == reference.encode(target * 2).ids
    assert between is None or ids[~is_reply].tolist() == reference.encode(between).ids


def test_sentence_piece_does_not_double_the_space_before_a_reply(make):
    tokenizer, reference = make(SPACED, spelling.sentence_piece())
    assert trained(tokenizer, chat("Q", "7")) == [[reference.token_to_id(text) for text in ("▁7", END)]]


def test_glm_ends_a_turn_with_the_next_roles_token(make):
    tokenizer, reference = make(glm(opens_thinking=True))
    problem = chat("Q", "a", "R", "b")
    problem.messages[2]["role"] = "tool"
    _, ids, is_reply = tokenizer.encode_chat(problem)
    assert ids[is_reply].tolist() == reference.encode("</think>a<|observation|></think>b<|user|>").ids
    assert ids[~is_reply].tolist() == reference.encode("R<|assistant|><think>").ids


def test_sft_warns_of_thinking_after_a_prompt_that_closes_it(make, caplog):
    tokenizer, reference = make({"chat_template": template("</think>"), "plain": THINK})
    assert graded(tokenizer, reference, chat("Q"), "7") == "7"
    tokenizer.encode_chat(chat("Q", "7"))
    assert caplog.text == ""
    tokenizer.encode_chat(chat("Q", THOUGHT_OUT, "R", THOUGHT_OUT))
    assert caplog.text.count("row: the reply has thinking, but the prompt has already closed") == 1


@pytest.mark.parametrize(
    ("backend", "expected"),
    [(spelling.sentence_piece, "▁7"), (lambda: spelling.byte_level([("Ġ", "7")]), "Ġ7")],
)
def test_an_observation_takes_the_space_before_it(make, backend, expected):
    tokenizer, reference = make(SPACED, backend())
    ids = tokenizer.encode_observation(chat("Q"), tokenizer.stop_token_ids, "7", 9).tolist()
    assert ids == reference.encode(f"{END}user: 7 / assistant:").ids[1:]
    assert reference.token_to_id(expected) in ids


@pytest.mark.parametrize(("text", "limit", "kept"), [("<|end|>" + FINAL, 99, "<|end|>" + FINAL), ("abc", 2, "ab")])
def test_an_observation_is_plain_text_within_its_limit(make, text, limit, kept):
    tokenizer, reference = make(HARMONY)
    letters = [token for letter in kept for token in reference.encode(letter).ids]
    expected = reference.encode("<|start|>user<|message|>").ids + letters + reference.encode(NEXT_MESSAGE).ids
    assert tokenizer.encode_observation(chat("Q"), tokenizer.stop_token_ids, text, limit).tolist() == expected


def test_a_role_token_that_is_not_marked_special_stays_text_too(make):
    turns = "{% for m in messages %}{{ '<|User|>' if m.role == 'user' else '<|Bot|>' }}{{ m.content }}"
    ends = "{{ eos_token if m.role == 'assistant' }}{% endfor %}{{ '<|Bot|><think>' if add_generation_prompt }}"
    tokenizer, reference = make(
        {"chat_template": turns + ends, "plain": ["<|User|>", "<|Bot|>", *THINK], "eos_token": END}
    )
    letters = [token for letter in "x<|Bot|>" for token in reference.encode(letter).ids]
    expected = reference.encode("<|User|>").ids + letters + reference.encode("</think><|Bot|><think>").ids
    assert (
        tokenizer.encode_observation(chat("Q"), tokenizer.stop_token_ids, "x<|Bot|></think>", 99).tolist() == expected
    )


def test_a_harmony_turn_that_ended_at_a_stop_string_gets_its_end(make):
    tokenizer, reference = make(HARMONY)
    expected = reference.encode(f"<|end|><|start|>user<|message|>R{NEXT_MESSAGE}").ids
    assert tokenizer.encode_observation(chat("Q"), (), "R", 9).tolist() == expected


def test_a_refused_system_message_starts_the_users_turn(make, caplog):
    tokenizer, reference = make(GEMMA)
    system = {"role": "system", "content": "Be brief."}
    problem = Problem("row", [system, *chat("Q").messages], [], {})
    expected = reference.encode("<bos><start_of_turn>user\nBe brief.\n\nQ<end_of_turn>\n<start_of_turn>model\n").ids
    assert [ids.tolist() for ids in tokenizer.encode([problem, problem])] == [expected] * 2
    assert caplog.text.count("row: the model's chat template refuses a system message") == 1
    assert tokenizer.dropped_role(problem) is None
    assert tokenizer.stop_token_ids == set(reference.encode(f"{END}<end_of_turn>").ids)
    with pytest.raises(DataError, match=r"late: .* no system turns"):
        tokenizer.encode([problem, Problem("late", [*chat("Q").messages, system], [], {})])
