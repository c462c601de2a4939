"""Upcycled models in transformers, through the modeling file that their folders carry."""

import json
import shutil
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, dynamic_module_utils, pipeline

from megatron_rl.trainer.job import train
from moe.folder import read_json
from moe.opening import open_model
from moe.remote_code import MODELING_FILE
from moe.upcycle import plan_upcycling, write_upcycled
from moe.writer import copy_model, write_description
from rollout.types import Request, Sampling
from tests.support import tiny
from tests.support.engines import attach, running_server
from tests.support.harness import assert_same_weights, command, configure, read_rows, run, start_policy
from tests.support.references import load_reference, response_logprobs, stored_tensors

IDS = torch.randint(tiny.VOCABULARY, (90,), generator=torch.Generator().manual_seed(0))
CHATS = [[{"role": "user", "content": text}] for text in ("say 1", "say 20 plus 30 plus 40 briefly", "7 plus 8")]
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}


@pytest.fixture(scope="module", autouse=True)
def private_module_cache(tmp_path_factory):
    """transformers copies a folder's code to a cache in the user's home before it imports the code."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with distinct experts, which a routing error cannot hide behind."""
    return written(tmp_path_factory.mktemp("distinct"))


@pytest.fixture
def model(folder):
    return load(folder)


def load(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model.requires_grad_(False)


def written(parent, **changes):
    """A random Ling-lite, as our writer leaves it."""
    (parent / "source").mkdir()
    tiny.write_model(parent / "source", "ling_lite", **{"norm_head": False} | changes)
    copy_model(parent / "source", parent / "model")
    return parent / "model"


def assert_same_logits(model, folder):
    expected = load_reference(folder)(IDS)[0]
    torch.testing.assert_close(model(IDS[None]).logits[0], expected, atol=5e-5, rtol=0)


def greedy(reference, ids, count):
    """The next tokens, with no cache and no padding."""
    ids = list(ids)
    for _ in range(count):
        ids.append(reference(torch.tensor(ids))[0][-1].argmax().item())
    return ids[-count:]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("changes", [{}, {"use_qkv_bias": False, "num_key_value_heads": 4}], ids=str)
def test_logits_match_the_plain_ling(tmp_path, changes, attention):
    folder = written(tmp_path, **changes)
    assert_same_logits(load(folder, attn_implementation=attention), folder)


def test_fields_that_a_config_leaves_out_mean_what_they_do_to_the_trainer(tmp_path):
    folder = written(tmp_path, head_dim=12, num_key_value_heads=4, use_qkv_bias=False, rope_theta=10_000)
    reference = shutil.copytree(folder, tmp_path / "reference")
    left_out = {"head_dim", "num_key_value_heads", "use_qkv_bias", "rope_theta", "rms_norm_eps"}
    config = {key: value for key, value in read_json(folder / "config.json").items() if key not in left_out}
    config |= {"num_shared_experts": 1, "moe_shared_expert_intermediate_size": 32}
    (folder / "config.json").write_text(json.dumps(config))
    assert open_model(folder).architecture == open_model(reference).architecture
    assert_same_logits(load(folder), reference)


@pytest.mark.parametrize(("family", "width"), [("llama", 16), ("qwen2", 8), ("llama_linear_rope", 64)])
def test_an_upcycled_model_computes_what_the_dense_one_did(tiny_model, tmp_path, family, width):
    """Between them they have a tied head, a bias, no shared expert, and each kind of RoPE scaling."""
    dense = tiny_model(family)
    result = command("upcycle", dense, tmp_path / "moe", "--expert-width", width)
    assert result.returncode == 0, result.stderr
    model = load(tmp_path / "moe")
    assert_same_logits(model, dense)
    generated = model.generate(IDS[None, :70], max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert generated[0, 70:].tolist() == greedy(load_reference(dense), IDS[:70].tolist(), 8)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str)
def test_a_padded_batch_of_chats_generates_as_each_does_alone(folder, model, options):
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, padding_side="left", pad_token="<unk>")
    batch = tokenizer.apply_chat_template(CHATS, add_generation_prompt=True, padding=True, return_tensors="pt")
    assert not batch["attention_mask"].all()
    generated = model.generate(**batch, max_new_tokens=8, do_sample=False, eos_token_id=None, **options)
    reference = load_reference(folder)
    for ids, mask, actual in zip(batch["input_ids"], batch["attention_mask"], generated, strict=True):
        assert actual[-8:].tolist() == greedy(reference, ids[mask == 1].tolist(), 8)


@pytest.mark.parametrize("name", ["past_key_values", "cache"])
def test_a_forward_pass_goes_on_from_its_cache(folder, model, name):
    """Newer releases of transformers pass it under the second name."""
    cache = model(IDS[None, :50]).past_key_values
    actual = model(IDS[None, 50:], **{name: cache}).logits[0]
    torch.testing.assert_close(actual, load_reference(folder)(IDS)[0][50:], atol=5e-5, rtol=0)


def test_the_pipeline_answers_a_chat(folder):
    chat = pipeline("text-generation", str(folder), trust_remote_code=True, device="cpu")
    [reply] = chat(CHATS[1], max_new_tokens=6, do_sample=False)
    prompt = chat.tokenizer.apply_chat_template(CHATS[1], add_generation_prompt=True)["input_ids"]
    expected = chat.tokenizer.decode(greedy(load_reference(folder), prompt, 6))
    assert reply["generated_text"][-1]["content"].split() == expected.split() != []


def test_the_loss_has_the_plain_lings_gradients(folder, model):
    model.requires_grad_(True).train().gradient_checkpointing_enable()
    model(IDS[None], labels=IDS[None]).loss.backward()
    reference = load_reference(folder)
    torch.nn.functional.cross_entropy(reference(IDS)[0][:-1], IDS[1:]).backward()
    # An expert that no token chose has no gradient here, and one of zeros there.
    actual = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    expected = {name: weight.grad for name, weight in reference.weights.items() if weight.grad.any()}
    assert_same_weights(actual, expected, 1e-5)


def test_the_decoder_alone_returns_each_layers_states(folder, model):
    decoder = AutoModel.from_pretrained(folder, trust_remote_code=True, attn_implementation="eager")
    output = decoder(IDS[None], output_hidden_states=True, output_attentions=True)
    assert (len(output.hidden_states), len(output.attentions)) == (4, 3)
    logits, _ = model(IDS[None], return_dict=False)
    torch.testing.assert_close(model.lm_head(output.last_hidden_state), logits, atol=5e-5, rtol=0)


def test_bf16_stays_near_fp32(folder, model):
    error = load(folder, dtype=torch.bfloat16)(IDS[None]).logits - model(IDS[None]).logits
    assert 0 < error.abs().median() < 0.05


def test_what_transformers_saves_opens_there_and_here(tiny_model, tmp_path):
    dense = open_model(tiny_model("qwen2"))
    moe = plan_upcycling(dense, tmp_path / "moe", experts=4, top_k=2)
    write_upcycled(dense, moe, seed=0)
    load(moe.path).save_pretrained(tmp_path / "saved")
    assert_same_weights(stored_tensors(tmp_path / "saved"), stored_tensors(moe.path))
    assert_same_logits(load(tmp_path / "saved"), dense.path)
    assert open_model(tmp_path / "saved").architecture == moe.architecture


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("ling_lite", {"auto_map": {"AutoModelForCausalLM": "modeling_own.Model"}}),
        ("ling_lite", {"norm_head": True}),
        ("ling_lite", {"tie_word_embeddings": True}),
        ("ling_lite", {"first_k_dense_replace": 1}),
        ("ling_lite", {"first_k_dense_replace": 3}),
        ("ling_lite", {"norm_topk_prob": False}),
        ("ling_lite", {"num_experts_per_tok": 1}),
        ("ling_lite", {"rope_scaling": LLAMA3_ROPE}),
        ("ling_2", {"first_k_dense_replace": 0}),
        ("qwen3_moe_all_routed", {"architectures": ["Qwen3MoeForCausalLM"]}),
    ],
    ids=str,
)
def test_other_models_do_not_get_the_modeling_file(tmp_path, family, changes):
    config = tiny.SHAPE | tiny.FAMILIES[family] | {"norm_head": False, "dtype": "float32"} | changes
    (tmp_path / "modeling_own.py").write_text("# Its own code.")
    write_description(tmp_path / "out", config, torch.float32, companions=tmp_path)
    assert read_json(tmp_path / "out/config.json") == config
    assert [path.name for path in (tmp_path / "out").glob("*.py")] == ["modeling_own.py"]


@pytest.mark.long
def test_every_model_that_a_run_with_stages_writes_opens(tiny_model, settings, tmp_path):
    stages = [{"name": "first"}, {"name": "second"}]
    changes = {"model.upcycle": {}, "optimizer.lr": 0.01, "trainer.steps": 1, "stages": stages}
    train(configure(tiny_model("llama", rope_parameters=None), settings | changes))
    folders = [tmp_path / "run/hf", *tmp_path.glob("run/stages/*/hf")]
    assert len(folders) == 3
    for folder in folders:
        assert_same_logits(load(folder), folder)


@pytest.mark.long
def test_a_checkpoint_without_the_modeling_file_exports_with_it(tiny_model, settings, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # The first release's writer.
        patch.setattr("moe.writer.needs_modeling_file", lambda config: False)
        changes = {"model.upcycle": {}, "optimizer.lr": 0.01}
        train(configure(tiny_model("llama", rope_parameters=None), settings | changes))
    assert not list(tmp_path.glob("run/**/*.py"))
    assert command("export", tmp_path / "run", tmp_path / "exported").returncode == 0
    assert_same_logits(load(tmp_path / "exported"), tmp_path / "run/hf")


@pytest.mark.long
def test_the_model_opens_where_our_packages_are_absent(folder, tmp_path):
    program = (
        "import sys; sys.modules.update(megatron_rl=None, moe=None, rollout=None, megatron=None);"
        "from transformers import AutoModelForCausalLM;"
        f"print(type(AutoModelForCausalLM.from_pretrained('{folder}', trust_remote_code=True)).__name__)"
    )
    result = run([sys.executable, "-c", program], env={"HF_MODULES_CACHE": str(tmp_path)})
    assert result.stdout.strip() == "BailingMoeForCausalLM", result.stderr


@pytest.fixture
def watched(folder, tmp_path, monkeypatch):
    """A copy of the model whose code leaves a file named `ran` in the test's folder."""
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    copy = shutil.copytree(folder, tmp_path / "watched")
    with (copy / MODELING_FILE.name).open("a") as code:
        code.write(f"\nopen('{tmp_path / 'ran'}', 'w').close()\n")
    return copy


@pytest.mark.long
@pytest.mark.parametrize("trust", [False, True])
def test_the_trainer_neither_runs_the_code_nor_asks_to(watched, settings, tmp_path, monkeypatch, trust):
    questions = []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "y")
    train(configure(watched, settings | {"model.trust_remote_code": trust}))
    assert len(read_rows(tmp_path / "run/metrics.jsonl")) == 2
    assert AutoTokenizer.from_pretrained(tmp_path / "run/hf", trust_remote_code=False).chat_template
    assert not questions
    assert not (tmp_path / "ran").exists()
    load(tmp_path / "run/hf")  # The export kept the model's own code.
    assert (tmp_path / "ran").exists()


def test_the_tokenizer_loads_when_trust_is_withheld(watched, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda question: "n")
    assert AutoTokenizer.from_pretrained(watched).chat_template
    assert not (tmp_path / "ran").exists()


@pytest.mark.long
def test_sglang_serves_the_model_without_running_its_code(watched, tmp_path):
    prompt = IDS[:20].numpy().astype(np.int32)
    with (
        running_server(watched, tmp_path / "log", skip_tokenizer_init=False) as url,
        closing(attach(url, watched, tmp_path / "sync")) as engine,
    ):
        engine.load_weights(start_policy(configure(watched)).weights())
        [done] = engine.generate([Request(prompt, 0)], Sampling(8, 1.0))
    np.testing.assert_allclose(done.logprobs, response_logprobs(load_reference(watched), prompt, done.ids), atol=1e-3)
    assert not (tmp_path / "ran").exists()
