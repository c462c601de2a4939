"""Pipelines of stages, and the choice of a checkpoint by entropy."""

import json
import random
import shutil
from statistics import fmean

import pytest
import torch
import transformers

from megatron_rl.config import dump_config, load_config
from megatron_rl.config.stages import stage_configs
from megatron_rl.trainer.evaluation.selection import Measurement, choose
from megatron_rl.trainer.job import train
from moe.errors import InputError
from tests.support.forked import training_codes
from tests.support.harness import (
    BASE_CONFIG,
    as_overrides,
    assert_same_weights,
    command,
    configure,
    read_rows,
    without_times,
    write_rows,
)
from tests.support.references import stored_tensors

pytestmark = pytest.mark.long


@pytest.fixture
def recipe(settings, tmp_path):
    """Ring-lite's stages, on a toy task."""
    chats = write_rows(tmp_path / "chats.jsonl", [{"prompt": f"say {n}", "response": f"{n} {n}"} for n in range(6)])
    prompts, sft = str(settings["data.train"]), {"algorithm": {"name": "sft"}, "data": {"train": str(chats)}}
    mix = [{"path": prompts, "domain": name, "weight": 1} for name in ("code", "science")]
    stages = [
        {"name": "sft", **sft, "sft": {"epochs": 3, "batch_size": 3}},
        {"name": "choose", "select": {"responses": 8, "band": [0, 0.1]}},
        {"name": "math", "trainer": {"steps": 3}, "carry_optimizer": True},
        {"name": "more", "data": {"train": mix}, "rollout": {"max_new_tokens": 4}, "carry_reference": True},
        {"name": "general", **sft, "trainer": {"steps": 1}},
    ]
    algorithm = {"name": "c3po", "token_budget": 30, "kl_coef": 0.1}
    shared = {"algorithm": algorithm, "router.replay": "rollout", "optimizer.lr": 0.01, "trainer.save_every": 1}
    return settings | shared | {"data.eval": prompts, "evaluation.max_prompts": 2, "stages": stages}


def two_stages(settings, tmp_path, **carry):
    """Both replay one batch, so one run of two steps is the reference."""
    rows = [{"group": 0, "prompt_ids": [1, 6], "response_ids": [9 + n, 20, 2], "reward": n % 2} for n in range(4)]
    replay = {"engine": "replay", "replay_path": str(write_rows(tmp_path / "replay.jsonl", rows))}
    plain = settings | {"rollout": replay, "algorithm.kl_coef": 1.0, "optimizer.lr": 0.01}
    return plain, plain | {"trainer.steps": 1, "stages": [{"name": "a"}, {"name": "b", **carry}]}


@pytest.mark.parametrize(
    ("carry", "equivalent"),
    [
        ({"carry_optimizer": True, "carry_reference": True}, {}),
        ({"carry_optimizer": True}, {"algorithm.reference_reset_steps": 1}),
        ({}, {"algorithm.reference_reset_steps": 1, "algorithm.reference_reset_optimizer": True}),
    ],
    ids=["both", "optimizer", "neither"],
)
def test_what_carries_over_is_what_one_run_would_keep(tiny_model, settings, tmp_path, carry, equivalent):
    """In bf16, where the exported model has lost most of an update."""
    plain, staged = two_stages(settings | {"model.dtype": "bfloat16"}, tmp_path, **carry)
    train(configure(tiny_model("qwen3_moe"), staged))
    train(configure(tiny_model("qwen3_moe"), plain | equivalent | {"trainer.output_dir": tmp_path / "one"}))
    for name in ("run", "one"):
        assert command("export", tmp_path / name, tmp_path / f"{name}-32", "--dtype", "float32").returncode == 0
    assert_same_weights(stored_tensors(tmp_path / "run-32"), stored_tensors(tmp_path / "one-32"))
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), stored_tensors(tmp_path / "one/hf"))
    assert (read_rows(tmp_path / "run/metrics.jsonl")[1]["train/kl"] > 1e-4) == ("carry_reference" in carry)


@pytest.mark.parametrize(
    ("ranks", "parallel"), [(1, {}), pytest.param(2, {"ep": 2}, marks=pytest.mark.slow)], ids=["one-rank", "two-ranks"]
)
def test_a_pipeline_killed_anywhere_ends_as_an_unbroken_one(tiny_model, recipe, tmp_path, ranks, parallel):
    folder, rng, recipe = (
        tiny_model("qwen3_moe", num_hidden_layers=2),
        random.Random(0),
        recipe | {"parallel": parallel},
    )
    assert training_codes(configure(folder, recipe | {"trainer.output_dir": tmp_path / "unbroken"}), ranks) == {0}
    killed_in = set()
    while training_codes(configure(folder, recipe), ranks, fate=(rng.randint(60, 120) * ranks, None)) != {0}:
        killed_in.add(max(path.name for path in (tmp_path / "run/stages").iterdir()))
    assert len(killed_in) >= (3 if ranks == 1 else 2)
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), stored_tensors(tmp_path / "unbroken/hf"))
    rows = read_rows(tmp_path / "run/metrics.jsonl")
    assert without_times(rows) == without_times(read_rows(tmp_path / "unbroken/metrics.jsonl"))
    assert [row["step"] for row in rows] == list(range(13))
    assert [row["stage"] for row in rows] == ["sft"] * 7 + ["math"] * 3 + ["more"] * 2 + ["general"]
    mixed = rows[10]
    assert mixed["rollout/length"] <= 4
    counts = [mixed[f"domain/{name}/samples"] for name in ("code", "science")]
    rewards = [mixed[f"domain/{name}/reward"] for name in ("code", "science")]
    assert fmean(rewards, counts) == pytest.approx(mixed["reward/mean"])
    assert mixed["domain/code/tokens"] + mixed["domain/science/tokens"] == 30
    assert rows[-1]["eval/domain/rows/accuracy"] == rows[-1]["eval/accuracy"]


def test_a_finished_pipeline_can_be_moved_evaluated_and_extended_but_not_rewritten(tiny_model, recipe, tmp_path):
    model, stages = tiny_model("qwen3_moe", num_hidden_layers=2), recipe["stages"]
    train(configure(model, recipe | {"stages": stages[:3], "trainer.output_dir": tmp_path / "first"}))
    shutil.move(tmp_path / "first", run := tmp_path / "run")
    chosen = json.loads((run / "stages/2-choose/selection.json").read_text())
    assert chosen["chosen"] == min(chosen["candidates"], key=lambda each: each["entropy"])["candidate"]
    before = stored_tensors(run / "hf")
    for changed, message in [
        ([*stages[:2], {"name": "other"}], "3-math is the work of a stage that this config lacks"),
        ([stages[0] | {"sft": {"epochs": 4, "batch_size": 3}}, *stages[1:3]], "sft must stay finished"),
        ([stages[0], {"name": "choose", "select": {"band": [1, 2]}}, stages[2]], "choose must stay finished"),
        (None, "it has stages"),
    ]:
        with pytest.raises(InputError, match=message):
            train(configure(model, recipe | {"stages": changed}))
    assert "3-math/checkpoints/step_000003" in command("eval", run).stdout
    train(configure(model, recipe | {"trainer.timeout_seconds": 999, "rollout.max_batch": 9}))
    assert_same_weights(stored_tensors(run / "superseded/1/hf"), before)
    assert_same_weights(stored_tensors(run / "hf"), stored_tensors(run / "stages/5-general/hf"))
    assert "already finished" in command("train", run / "config.yaml").stdout


def test_another_band_chooses_again_without_measuring_again(tiny_model, recipe, tmp_path):
    (file := tmp_path / "recipe.yaml").write_text(
        dump_config(configure(tiny_model("qwen3", num_hidden_layers=2), recipe))
    )
    shorter = ["router.replay=none", *(f"stages.{name}=null" for name in ("math", "more", "general"))]
    for band in ([0, 0.1], [99, 100]):
        result = command("train", file, *shorter, f"stages.choose.select.band={band}")
    choice = json.loads((tmp_path / "run/stages/2-choose/selection.json").read_text())
    assert choice["chosen"] == max(choice["candidates"], key=lambda each: each["entropy"])["candidate"]
    assert "Measuring" not in result.stdout
    command("export", choice["chosen"], tmp_path / "chosen")
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), stored_tensors(tmp_path / "chosen"))


def test_a_late_stages_mistake_shows_before_any_training(tiny_model, recipe, tmp_path):
    recipe["stages"][-1]["data"] = {"train": str(tmp_path / "missing.jsonl")}
    with pytest.raises(InputError, match=r"stage general: cannot read .*missing.jsonl"):
        train(configure(tiny_model("qwen3_moe"), recipe))
    assert not (tmp_path / "run").exists()


def test_a_stage_takes_its_own_keys_over_the_top_levels(recipe, tmp_path):
    (file := tmp_path / "recipe.yaml").write_text(dump_config(configure("model", recipe)))
    changes = ["optimizer.lr=0.5", "stages.math.optimizer.lr=0.25", "stages.choose=null"]
    runs = stage_configs(load_config(file, changes))
    assert [each.optimizer.lr for each in runs] == [0.5, 0.25, 0.5, 0.5]
    assert [each.algorithm.token_budget for each in runs] == [None, 30, 30, None]
    assert [each.router.replay for each in runs] == ["none", "rollout", "rollout", "none"]
    with pytest.raises(InputError, match="there is no stage maths"):
        load_config(file, ["stages.maths.trainer.steps=1"])
    with pytest.raises(InputError, match="each stage sets its own"):
        load_config("dense-7b", ["stages.sft=null", "stages.choose=null", "trainer.steps=1"])


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"name": "a", "rollout": {"promts": 1}}], "stage a: unknown key rollout.promts"),
        ([{"name": "a"}, {"name": "a"}], "two stages are named a"),
        ([{"name": "../a"}], "stages.name"),
        (["a"], "stage 1 should hold a name"),
        ("a", "stages should be a list"),
        ([{"name": "a", "model": {"path": "b"}}], "model.path is the same for all stages"),
        ([{"name": "a", "carry_optimizer": True}], "needs a training stage before it"),
        ([{"name": "a"}, {"name": "b", "carry_reference": True}], "needs algorithm.kl_coef"),
        ([{"name": "a"}, {"name": "b", "carry_optimizer": True, "optimizer": {"name": "sgd"}}], "optimizer.name"),
        ([{"name": "a", "select": None}], "needs select.candidates"),
    ],
)
def test_stages_that_cannot_work_are_refused(stages, message):
    with pytest.raises(InputError, match=message):
        configure("model", {"stages": stages})


def test_the_band_decides_before_accuracy():
    def chosen(*pairs):
        return choose([Measurement(str(n), *[entropy, 0, 1, score]) for n, (entropy, score) in enumerate(pairs)], band)

    band = (0.3, 0.5)
    assert chosen((0.7, 0.2), (0.49, 0.4), (0.31, 0.5), (0.2, 0.9)).candidate == "2"
    assert chosen((0.49, None), (0.41, None), (0.31, None)).candidate == "1"
    assert chosen((0.9, 0.9), (0.55, 0.1), (0.1, 0.9)).candidate == "1"


def test_measured_entropy_is_that_of_transformers(tiny_model, tmp_path):
    """Responses of one token to one prompt, so the true value is that of one distribution."""
    folders, exact = [tiny_model("qwen3"), tiny_model("qwen3_moe")], []
    for folder in folders:
        ids = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids
        prompt = torch.tensor([ids(["<s>", "user", "say", "1", "</s>", "assistant"])])
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(prompt).logits[0, -1]
        exact.append(torch.distributions.Categorical(logits=logits / 0.3).entropy().item())
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "say 1", "answer": 1}])
    settings = {"data": {"train": str(rows), "eval": str(rows)}, "trainer.output_dir": tmp_path / "out"}
    settings |= {"rollout": {"temperature": 0.3, "max_new_tokens": 1, "top_p": 0.5}}
    settings |= {"select": {"responses": 3000, "band": [exact[1] - 0.1, exact[1] + 0.1]}}
    options = ["--config", BASE_CONFIG, "--output", tmp_path / "chosen"]
    result = command("select", *folders, *options, *as_overrides(settings))
    assert result.returncode == 0, result.stderr
    measured = json.loads((tmp_path / "out/eval/select_1/selection.json").read_text())["candidates"]
    for each, true in zip(measured, exact, strict=True):
        assert abs(each["entropy"] - true) < 3 * each["entropy_error"] < 0.15
        assert f"{each['entropy']:.3f}" in result.stdout
    assert_same_weights(stored_tensors(tmp_path / "chosen"), stored_tensors(folders[1]))


def test_the_miniatures_held_out_sums_are_never_trained_on():
    def digits(*sources):
        rows = command("data", "show", *(f"builtin:mini-{each}" for each in sources)).stdout.splitlines()
        found = {
            ("".join(sorted(filter(str.isdigit, row["messages"][0]["content"]))), row["answer"])
            for row in map(json.loads, rows)
        }
        assert all(sum(map(int, terms)) == int(answer) for terms, answer in found)
        return found

    domains = ("math", "code", "science")
    trained = digits(*(domain + part for domain in domains for part in ("", "-worked")))
    assert trained.isdisjoint(held_out := digits(*(f"{domain}-held-out" for domain in domains)))
    assert len(held_out) > 100


@pytest.mark.slow
def test_the_miniature_learns(tmp_path):
    assert command("train", "ring-lite-mini", f"trainer.output_dir={tmp_path}").returncode == 0
    start = read_rows(tmp_path / "stages/3-math/metrics.jsonl")[0]["eval/accuracy"]
    assert read_rows(tmp_path / "metrics.jsonl")[-1]["eval/accuracy"] > start + 0.1
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf").config.model_type == "qwen3_moe"
