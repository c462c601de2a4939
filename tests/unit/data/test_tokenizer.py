"""Text to tokens and back. The reference is the tokenizers library on the same tokenizer.json, or text written out."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers

from megatron_rl.data.problems import Problem
from megatron_rl.data.tokenizer import Tokenizer
from moe.errors import ModelError
from moe.opening import open_model
from moe.tokenizer_files import correct_tokenizer_files
from moe.writer import export_model
from rollout.types import turns_of
from tests.support import spelling
from tests.support.harness import command, write_rows
from tests.support.spelling import END, END_OF_TURN, START, template

TEXT = "def f(x):\n    return  12 \\times x\t# é 数"
THINK = ["<think>", "</think>"]
ASKED = "<|turn|>user:Q<|over|>;<|turn|>assistant:"
MARKERS = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("<thought>", "</thought>"),
]


@pytest.fixture
def make(tmp_path):
    """Returns our tokenizer, and the reference."""

    def make_both(backend=None, templated=True, stops=None, **settings):
        reference = spelling.write_tokenizer(tmp_path / "model", backend, **settings)
        return Tokenizer(open_model(tmp_path / "model"), templated, False, stops), reference

    return make_both


def chat(*texts):
    messages = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return Problem("row", messages, [], {})


def ids_of(reference, text):
    return np.array(reference.encode(text).ids, np.int32)


def graded(tokenizer, reference, problem, response):
    return tokenizer.reply_text(problem, tokenizer.encode([problem])[0], ids_of(reference, response))


def trained(tokenizer, problem):
    _, ids, mask = tokenizer.encode_chat(problem)
    return [turn.tolist() for turn in turns_of(ids, mask)]


@pytest.mark.parametrize(
    "label",
    ["LlamaTokenizerFast", "LlamaTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer", "GemmaTokenizer", "NoSuchClass"],
)
def test_tokenizer_json_holds_under_any_label(make, label, caplog):
    # Each class would split the text where this tokenizer merges it.
    backend = spelling.byte_level([("1", "2"), (")", ":"), ("):", "Ċ"), ("x", "ĉ")])
    tokenizer, reference = make(backend, templated=False, tokenizer_class=label)
    [ids] = tokenizer.encode([chat(TEXT)])
    assert (ids.tolist(), tokenizer.decode(ids), caplog.text) == (reference.encode(TEXT).ids, TEXT, "")


def test_a_start_token_that_only_the_settings_ask_for_is_added(make):
    tokenizer, reference = make(templated=False, bos_token=START, add_bos_token=True)
    assert tokenizer.encode([chat("Q")])[0].tolist() == reference.encode(f"{START}Q").ids


def test_transformers_reads_an_exported_base_model_as_it_was_trained(make, tmp_path):
    _, reference = make(tokenizer_class="LlamaTokenizerFast", eos_token=END)
    (tmp_path / "model/generation_config.json").write_text('{"do_sample": true}')
    exported = tmp_path / "hf"
    export_model(exported, [[("any", torch.zeros(1))]], open_model(tmp_path / "model"), torch.float32)
    assert transformers.AutoTokenizer.from_pretrained(exported).encode(TEXT) == reference.encode(TEXT).ids
    generation = transformers.GenerationConfig.from_pretrained(exported)
    assert (generation.eos_token_id, generation.do_sample) == (reference.encode(END + END_OF_TURN).ids, True)


def test_sound_files_are_exported_as_they_are(tiny_model, tmp_path):
    exported = shutil.copytree(tiny_model("llama"), tmp_path / "hf")
    correct_tokenizer_files(open_model(tiny_model("llama")), exported)
    ours, theirs = (
        {path.name: path.read_bytes() for path in each.iterdir()} for each in (exported, tiny_model("llama"))
    )
    assert ours == theirs


@pytest.mark.parametrize("step", [{"pre_tokenizer": pre_tokenizers.Metaspace()}, {"decoder": decoders.Fuse()}])
def test_a_tokenizer_that_garbles_words_is_refused(make, step):
    backend = spelling.byte_level()
    setattr(backend, *next(iter(step.items())))
    with pytest.raises(ModelError, match=r"turns 'two short words' into .*byte-level.*tokenizer_class"):
        make(backend)


@pytest.mark.parametrize(
    ("normalizer", "lost"),
    [
        (normalizers.Replace("\n", " "), "newlines, indentation."),
        (normalizers.Replace("  ", " "), "indentation."),
        (normalizers.Replace("9", "0"), "digits."),
        (normalizers.Replace("\\", ""), "LaTeX."),
        (normalizers.NFD(), "non-Latin text."),
    ],
)
def test_other_changes_to_text_are_named(make, caplog, normalizer, lost):
    backend = spelling.byte_level()
    backend.normalizer = normalizer
    make(backend)
    assert f"does not keep {lost}" in caplog.text
    assert "its normalizer rewrites the text" in caplog.text


def test_sound_and_toy_tokenizers_draw_no_warning(make, tiny_model, caplog):
    make(spelling.sentence_piece())
    Tokenizer(open_model(tiny_model("llama")), True, False)
    assert caplog.text == ""


def test_a_damaged_tokenizer_is_named(make, tmp_path):
    make(added_tokens_decoder={})
    (tmp_path / "model/tokenizer.json").write_text("version 1 of a pointer to a large file")
    with pytest.raises(ModelError, match="cannot load the tokenizer"):
        Tokenizer(open_model(tmp_path / "model"), True, False)


@pytest.mark.parametrize("backend", [spelling.byte_level, spelling.sentence_piece])
def test_the_tokens_bytes_spell_the_text(make, backend):
    tokenizer, reference = make(backend())
    table = tokenizer.token_bytes()
    spelt = b"".join(table[token] for token in reference.encode(f"{TEXT} 7{START}").ids)
    assert spelt.removeprefix(b" ") == f"{TEXT} 7{START}".encode()


@pytest.mark.parametrize("kind", ["special", "plain"])
@pytest.mark.parametrize(("begin", "end"), MARKERS)
def test_any_familys_thinking_is_in_think_tags_for_graders_and_in_its_own_for_sft(make, kind, begin, end):
    tokenizer, reference = make(**{kind: [begin, end]})
    assert graded(tokenizer, reference, chat("Q"), f"{begin}a{end}b") == "<think>a</think>b"
    assert trained(tokenizer, chat("Q", "<think>a</think>b")) == [reference.encode(f"{begin}a{end}b{END_OF_TURN}").ids]
    tokenizer, reference = make(chat_template=template(begin), **{kind: [begin, end]})
    assert graded(tokenizer, reference, chat("Q"), f"a{end}b") == "<think>a</think>b"
    assert trained(tokenizer, chat("Q", "b")) == [reference.encode(f"{end}b{END_OF_TURN}").ids]


def test_markers_in_ordinary_tokens_count_only_for_a_model_without_others(make):
    response = "◁think▷a◁/think▷<thinking>"
    assert graded(*make(), chat("Q"), response) == "<think>a</think><thinking>"
    assert graded(*make(plain=THINK), chat("Q"), response) == response


def test_tags_are_kept_and_control_tokens_are_not(make):
    tags = ["<answer>", "</answer>", "<search>", "</search>", "[TOOL_CALLS]", "<|python_tag|>"]
    controls = ["<|image|>", "<|tool|>", "[INST]", "[/INST]"]
    tokenizer, reference = make(special=tags + controls)
    ids = ids_of(reference, "".join([*tags, *controls, START, END]))
    assert (tokenizer.decode(ids), tokenizer.pieces(ids)) == ("".join(tags), tags + [""] * 6)
    letters = [token for letter in START for token in reference.encode(letter).ids]
    before, inside = tokenizer.encode_span(f"{START}<answer>7</answer>", len(START) + 8, len(START) + 9)
    assert (before.tolist(), inside.tolist()) == (letters + reference.encode("<answer>").ids, reference.encode("7").ids)


@pytest.mark.parametrize(
    ("opening", "prompt", "start"),
    [
        (None, "Q A: <think>", "<think>"),
        (None, "Q A: [THINK]\n", "<think>"),
        (None, "Think in <think> tags. Q", ""),
        (None, "Q <think></think>", ""),
        ("", "Begin with <think>", ""),
        ("<think>\nWell,", "Q", "<think>"),
        ("<think>\n\n</think>\n\n", "Q", ""),
        ("{% if 'hard' in messages[0].content %}<think>{% endif %}", "hard", "<think>"),
        ("{% if 'easy' not in messages[0].content %}<think>{% endif %}", "easy", ""),
    ],
)
def test_each_prompt_decides_whether_the_thinking_is_open(make, opening, prompt, start):
    both = make(templated=opening is not None, chat_template=template(opening or ""))
    assert graded(*both, chat(prompt), "a") == f"{start}a"


def test_an_episodes_later_turns_open_as_its_row_asks(make):
    tokenizer, _ = make(chat_template=template("{% if 'easy' not in messages[0].content %}<think>{% endif %}"))
    afters = [tokenizer.decode_all(tokenizer.between_turns((), chat(row))[1]) for row in ("easy", "hard")]
    assert afters == ["<|over|>;<|turn|>assistant:", "<|over|>;<|turn|>assistant:<think>"]


@pytest.mark.parametrize(
    ("opening", "prefill", "prompt_end", "seen"),
    [
        ("", "It is ", "It is ", "It is a"),
        ("", "<think>\n", "<think>\n", "<think>\na"),
        ("<think>\n", "<think>\nSo", "<think>\nSo", "<think>\nSoa"),
        ("<think>\n", "So", "<think>\nSo", "<think>Soa"),
        ("<think>\n", "</think>", "<think>\n</think>", "<think></think>a"),
        ("[THINK]", "<think>So</think>", "[THINK]So[/THINK]", "<think>So</think>a"),
    ],
)
def test_a_prefill_is_continued_and_graded(make, opening, prefill, prompt_end, seen):
    tokenizer, reference = make(chat_template=template(opening), special=THINK)
    prefilled, plain = tokenizer.encode([chat("Q", prefill), chat("Q")])
    assert prefilled.tolist() == reference.encode(ASKED + prompt_end).ids
    assert plain.tolist() == reference.encode(ASKED + opening).ids
    assert graded(tokenizer, reference, chat("Q", prefill), "a") == seen


def test_the_space_after_a_plain_prompts_prefill_is_kept(make):
    tokenizer, reference = make(spelling.sentence_piece(), templated=False)
    problem = chat("Q A:", " It is")
    assert tokenizer.encode([problem])[0].tolist() == reference.encode("Q A: It is").ids
    assert tokenizer.reply_text(problem, ids_of(reference, "Q"), np.array([reference.token_to_id("▁7")])) == " It is 7"


@pytest.mark.parametrize(
    ("opening", "reply", "target"),
    [
        ("<think>\n", "7", "\n</think>\n\n7"),
        ("<think>\n", "<think>\na</think>7", "a</think>7"),
        ("<think>\n", "a</think>7", "a</think>7"),
        ("", "7", "7"),
    ],
)
def test_sft_closes_the_thinking_that_a_template_opens_in_every_turn(make, opening, reply, target):
    tokenizer, reference = make(chat_template=template(opening), special=THINK)
    assert trained(tokenizer, chat("Q", reply, "R", reply)) == [reference.encode(target + END_OF_TURN).ids] * 2


def test_sft_closes_the_thinking_that_a_plain_prompt_opens(make):
    tokenizer, reference = make(templated=False)
    assert trained(tokenizer, chat("Q [THINK]", "7")) == [reference.encode(f"[/THINK]7{END_OF_TURN}").ids]


@pytest.mark.parametrize("action", ["check", "show"])
@pytest.mark.parametrize("replies", [["<think>a"], ["[THINK]a"], ["<think>a</think>b<think>c"], ["<think>a", "R", "b"]])
def test_a_reply_that_leaves_its_thinking_open_is_a_bad_row(tmp_path, action, replies):
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"messages": each.messages} for each in (chat("Q", *replies), chat("Q", "A"))]
    )
    refused = command("data", action, rows, "algorithm.name=sft")
    assert (refused.returncode, "line 1: a reply opens its thinking" in refused.stderr) == (2, True)
    assert command("data", action, rows, "algorithm.name=sft", "data.skip_bad_rows=true").returncode == 0


@pytest.mark.parametrize(
    ("settings", "stops", "trained_end"),
    [
        ({}, END + END_OF_TURN, END_OF_TURN),
        ({"templated": False}, END, END),
        ({"stops": [256]}, END, END),
        ({"chat_template": template().replace("<|over|>", "<|over|><|document|>")}, END, END_OF_TURN + END),
        (
            {"chat_template": template() + "{{ '' if add_generation_prompt else eos_token }}"},
            END + END_OF_TURN,
            END_OF_TURN,
        ),
        ({"chat_template": template().replace("<|over|>", "")}, END + START, END),
        ({"chat_template": template().replace("<|over|>", "").replace("<|turn|>", "")}, END, END),
    ],
)
def test_a_base_model_stops_at_its_templates_end_of_turn(make, settings, stops, trained_end):
    tokenizer, reference = make(eos_token=END, **settings)
    assert tokenizer.stop_token_ids == set(reference.encode(stops).ids)
    assert trained(tokenizer, chat("Q", "A")) == [reference.encode(f"A{trained_end}").ids]


def test_show_prints_the_prompt_and_what_sft_trains(make, tmp_path):
    _, reference = make()
    model = f"model.path={tmp_path / 'model'}"
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "answer": 7}])
    shown = json.loads(command("data", "show", rows, model).stdout)
    assert (shown["prompt"], shown["prompt_ids"]) == (ASKED, reference.encode(ASKED).ids)
    without = command("data", "show", rows, f"{model}-absent")
    assert ("prompt" in json.loads(without.stdout), "model-absent is not a folder" in without.stderr) == (False, True)
    write_rows(rows, [{"messages": chat("Q", "A", "Q", "B").messages}])
    shown = json.loads(command("data", "show", rows, model, "algorithm.name=sft").stdout)
    assert (shown["prompt"], shown["response"]) == (ASKED, f"A<|over|>;{ASKED}B<|over|>")
    assert shown["trained"] == ["A<|over|>", "B<|over|>"]
    assert shown["trained_ids"] == [reference.encode(text).ids for text in shown["trained"]]


def test_a_turn_that_the_template_drops_is_named_and_one_that_it_rewrites_is_not(make, tmp_path, caplog):
    turns = "{% for m in messages if m.role != 'developer' %}{{ m.content | upper }}{% endfor %}"
    make(chat_template=turns)
    for role in ("system", "developer"):
        messages = [{"role": role, "content": "x is 3"}, {"role": "user", "content": "x?"}]
        rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": messages, "answer": 3}])
        assert command("data", "check", rows, f"model.path={tmp_path / 'model'}").returncode == 0
        assert ("leaves out a" in caplog.text) == (role == "developer")
    assert "line 1: the model's chat template leaves out a developer turn" in caplog.text


def test_sft_opens_thinking_that_a_reply_only_closes(make):
    tokenizer, reference = make()
    expected = reference.encode(f"<think>\nso</think>4{END_OF_TURN}").ids
    assert trained(tokenizer, chat("Q", "so</think>4")) == [expected]


@pytest.mark.parametrize(
    ("reply", "code"), [("<|begin_of_thought|>cut o", 2), ("<thinking>cut o", 2), ("Write <thinking> first.", 0)]
)
def test_sft_refuses_any_familys_thinking_that_is_left_open(make, tmp_path, reply, code):
    make(special=THINK)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "response": reply}])
    assert command("data", "check", rows, "algorithm.name=sft", f"model.path={tmp_path / 'model'}").returncode == code
