import json
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import jsonschema
import pytest
import yaml

from megatron_rl.config import dump_config, load_config, shipped_configs
from megatron_rl.config.messages import valid_keys
from megatron_rl.config.stages import stage_configs
from moe.errors import InputError
from scripts import configuration_page
from tests.support.harness import ROOT, cli, command, run

MINIMAL = "model: {path: some/model}\ndata: {train: rows.jsonl}\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_text(text="", *overrides):
        Path("mine.yaml").write_text(MINIMAL + text)
        return load_config("mine.yaml", overrides)

    return load_text


def test_defaults(load, tmp_path):
    config = load()
    assert (config.algorithm.name, config.optimizer.lr, config.optimizer.clip_grad) == ("grpo", 1e-6, 1.0)
    assert config.trainer.output_dir == tmp_path / "runs/mine"
    assert [source.path for source in config.data.train] == [str(tmp_path / "rows.jsonl")]


def test_scalars_take_their_declared_type(load):
    text = (
        "optimizer: {lr: 1e-6, clip_grad: null}\nalgorithm: {token_budget: 4.096e5}\nrollout: {save: yes, prompts: 010}"
    )
    config = load(text + "\ndata.system_prompt: no\ndata.instruction: 12:00:00\ntrainer.steps: 1_000")
    assert (config.optimizer.lr, config.optimizer.clip_grad, config.algorithm.token_budget) == (1e-6, None, 409_600)
    assert (config.rollout.save, config.rollout.prompts, config.trainer.steps) == (True, 10, 1000)
    assert (config.data.system_prompt, config.data.instruction) == ("no", "12:00:00")


def test_overrides(load):
    overrides = [
        "+optimizer.lr=3e-5",
        "model.freeze=[a, b]",
        "data.instruction=Say: x=1 # y",
        "optimizer.clip_grad=null",
    ]
    config = load("optimizer: {lr: 1, eps: 0.5}", *overrides, "router={z_coef: 1}", "router.freeze=True")
    assert (config.optimizer.lr, config.optimizer.eps, config.optimizer.clip_grad) == (3e-5, 0.5, None)
    assert (config.model.freeze, config.data.instruction) == (["a", "b"], "Say: x=1 # y")
    assert (config.router.z_coef, config.router.freeze) == (1, True)


def test_inheritance_merges_sections_and_follows_the_including_file(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/quickstart.yaml").write_text("base: quickstart\nrollout: {prompts: 3}\noptimizer:\n")
    (tmp_path / "sub/middle.yaml").write_text("base: quickstart\nmodel: {upcycle: null}")
    (tmp_path / "top.yaml").write_text("base: sub/middle.yaml\nrollout: {group_size: 5}")
    config = load_config(tmp_path / "top.yaml")
    assert (config.rollout.prompts, config.rollout.group_size, config.rollout.max_new_tokens) == (3, 5, 16)
    assert (config.optimizer.lr, config.model.upcycle) == (2e-5, None)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("rollout: {group_sise: 4}", [], "unknown key rollout.group_sise. The nearest valid key is rollout.group_size"),
        ("", ["optimiser.lr=1"], "unknown key optimiser.lr. The nearest valid key is optimizer.lr"),
        ("", ["trainer.lr=1"], "nearest valid key is optimizer.lr"),
        ("", ["optimizer.learning_rate=1"], "nearest valid key is optimizer.lr"),
        ("", ["model.megatron.fp8_recipy=delayed"], "nearest valid key is model.megatron.fp8_recipe"),
        ("", ["model.megatron.hidden_dropout=0.1"], "unknown key model.megatron.hidden_dropout"),
        ("optimizer:\n  lr: 1\n  lr: 2", [], "line 5: optimizer.lr is set twice"),
        ("model: {dtype: auto}", [], "line 3: model is set twice"),
        ("model.path: other", [], "model.path is set twice"),
        ("", ["trainer.seed=1", "+trainer.seed=2"], "trainer.seed is set twice"),
        ("", ["optimizer.lr=-1"], "optimizer.lr is '-1': it should be greater than or equal to 0"),
        ("", ["optimizer.lr=nan"], "optimizer.lr is 'nan': it should be a finite number"),
        ("", ["rollout.temperature=0"], "rollout.temperature is '0': it should be greater than 0"),
        ("", ["trainer.steps=2.5"], "trainer.steps is '2.5'"),
        ("", ["algorithm.name=cp3o"], "algorithm.name is 'cp3o': it should be 'grpo', 'c3po', "),
        ("", ["trainer.share_prompts=maybe"], "trainer.share_prompts is 'maybe': it should be true, false or auto"),
        ("", ["algorithm=c3po"], "algorithm is a section, not a value. Set its keys, such as algorithm.name"),
        ("", ["algorithm.name=c3po"], "needs algorithm.token_budget"),
        ("", ["reward.name=mine.py"], "FILE.py:FUNCTION"),
        ("", ["data.train="], "data.train is required"),
        ("", ["rollout.engine=replay"], "needs rollout.replay_path"),
        ("", ["rollout.replay_path=x"], "no effect without rollout.engine=replay"),
        ("", ["parallel.vpp=2"], "needs parallel.pp"),
        ("", ["rollout.engines=2"], "rollout.engines has no effect without rollout.engine=sglang"),
        ("rollout: {engine: sglang, urls: node:1}", [], "it should look like http://HOST:PORT"),
        ("rollout: {engine: sglang, urls: 'http://a:1', sync: ipc}", [], "sync=ipc needs rollout.placement=colocated"),
        ("rollout: {engine: sglang, ep: 2}", [], "must divide rollout.tp=1"),
        ("", ["launcher.address=auto"], "no effect without launcher.name=ray"),
        ("", ["slurm.partition=a\nb"], "slurm.partition is 'a\\nb'"),
        ("", ["slurm.time=soon"], "slurm.time is 'soon'"),
        ("", ["guard.watch=reward"], "guard.watch is 'reward': it should be 'grad_norm'"),
        ("", ["guard.window=4"], "guard.min_history=8 can never be met"),
        ("", ["model.megatron.fp8_recipe=mxfp8"], "fp8_recipe has no effect without model.megatron.fp8"),
        ("", ["optimizer.name=sgd", "optimizer.eps=1"], "eps has no effect without optimizer.name=adamw"),
        ("", ["algorithm.epochs=2"], "must be a multiple of algorithm.epochs=2"),
        ("", ["algorithm.updates_per_rollout=65"], "65 mini-batches, but a step has only 64 responses"),
        ("", ["algorithm.correction_high=3"], "correction_high has no effect without algorithm.correction"),
        ("", ["algorithm.filter=tied", "rollout.group_size=1"], "would drop every group"),
        ("", ["rollout.max_staleness=2"], "has no effect without rollout.mode"),
        ("", ["rollout.mode=partial", "rollout.pool_size=7"], "no room for one group of 8"),
        ("rollout: {engine: sglang, mode: async, offload: true}", [], "cannot have rollout.offload=true"),
        ("", ["evaluation.top_p=0.95"], "no effect while evaluation.temperature is 0"),
        ("", ["router.shift_floor=0.5"], "no effect without router.shift_weighting"),
        ("", ["data.train=[{path: a, wieght: 1}]"], "nearest valid key is data.train.weight"),
        ("", ["data.train=[{path: a, weight: 1}, b]"], "gives only some sources a weight"),
        ("", ["data.train=[{weight: 1}]"], "data.train.path is required"),
        ("", ["trainer.val_only=True"], "data.eval is required"),
        ("", ["evaluation.samples=4"], "evaluation.samples has no effect while evaluation.temperature is 0"),
        ("", ["reward.overlong_buffer=4"], "has no effect without overlong"),
        ("", ["reward.name=majority", "reward.majority_keep=9"], "more than rollout.group_size=8"),
        ("", ["evaluation.reward=rlpr"], "evaluation.reward is 'rlpr': it should be auto, math"),
        ("", ["judge.url=http://me:secret@host"], "judge.url: it should hold no password"),
        ("", ["critic.lr=1"], "critic.lr has no effect without algorithm.name=ppo"),
        ("", ["algorithm.gamma=0.9"], "algorithm.gamma has no effect without algorithm.advantage=gae"),
        ("", ["algorithm.reference_reset_steps=9"], "has no effect without algorithm.kl_coef"),
        ("", ["algorithm.name=opmd", "algorithm.token_budget=9"], "takes no algorithm.token_budget"),
        ("", ["algorithm.objective=reinforce"], "it should be ppo, gspo, cispo, opmd, mpo, FILE.py:FUNCTION"),
        ("", ["data.train=[a, 'reasoning-gym:b']"], "mixes endless sources with others"),
        ("", ["algorithm.name=mpo", "algorithm.updates_per_rollout=64"], "mpo pairs a group's responses"),
        ("", ["algorithm.name=sft", "data.train={path: a, prefill: So}"], "prefill has no effect with algorithm.name"),
        ("", ["steps"], "'steps' is not an override"),
        ("base: mine.yaml", [], "inherit from itself"),
        ("base: nowhere", [], "nowhere is neither a file nor a shipped config"),
        ("trainer: {steps: [}", [], "line 3: not valid YAML"),
    ],
)
def test_mistakes_are_named(load, text, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text, *overrides)


@pytest.mark.parametrize("text", ["optimizer:\n  lr:\xa01", "optimizer:\n\xa0\xa0lr: 1"])
def test_a_no_break_space_is_named(load, caplog, text):
    with pytest.raises(InputError):
        load(text)
    assert "mine.yaml, line 4 has a no-break space" in caplog.text


def test_model_path_is_required(tmp_path):
    (tmp_path / "empty.yaml").touch()
    with pytest.raises(InputError, match=r"model\.path is required"):
        load_config(tmp_path / "empty.yaml")


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_resolve_and_their_dump_loads_back(name, tmp_path):
    config = load_config(name, ["data.train=rows.jsonl", "data.system_prompt='null'", "model.megatron.fp8=hybrid"])
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "saved.yaml") == config


def test_a_config_error_exits_with_2_before_torch_is_imported():
    result = run([sys.executable, "-X", "importtime", "-m", "megatron_rl", "train", "quickstart", "rollout.promts=1"])
    assert result.returncode == 2
    assert "Error: unknown key rollout.promts" in result.stderr
    assert "Traceback" not in result.stderr
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


def test_print_config_shows_the_resolved_values():
    assert "token_budget: 99" in cli("train", "quickstart", "algorithm.token_budget=99", "--print-config").stdout


def test_the_manual_is_what_the_schema_gives_and_lists_every_key():
    keys, manual = set(valid_keys()), (ROOT / "docs/configuration.md").read_text()
    assert manual == configuration_page.page(), "run scripts/configuration_page.py"
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    assert {
        key for key in leaves if f"| `{key}`" not in manual.replace("`data.train.", "`data.eval.") + manual
    } == set()


@pytest.fixture(scope="module")
def editor():
    schema = json.loads(command("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    return lambda text: jsonschema.Draft202012Validator(schema).is_valid(yaml.load(text, AsEditorsRead))


class AsEditorsRead(yaml.SafeLoader):
    """In YAML 1.2, 1e-6 is a number."""


AsEditorsRead.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[\d.]+e-?\d+$"), list("0123456789"))


@pytest.mark.parametrize("name", shipped_configs())
def test_the_json_schema_takes_shipped_and_saved_configs(editor, name):
    assert editor(shipped_configs()[name].read_text())
    assert editor(dump_config(load_config(name, ["data.train=rows.jsonl"])))


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("base: quickstart\noptimizer:", True),
        ("rollout.group_size: 16", True),
        ("reward: {name: 'mine.py:f', plus: [format, {name: length, weight: 0.5}]}", True),
        ("algorithm: {token_budget: 4.096e5}\nguard: {watch: entropy}", True),
        ("stages: [{name: a, optimizer: {lr: 1e-5}}, {carry_optimizer: true}]", True),
        ("slurm: {options: {contiguous: true, nice: 5}, time: 30, account: 1234}\nwandb: {name: 7}", True),
        ("slurm: {options: {Nice: 5}}", False),
        ("slurm: {time: soon}", False),
        ("rollout: {group_sise: 4}", False),
        ("optimiser: {lr: 1}", False),
        ("rollout: {group_size: 0}", False),
        ("rollout: {top_k: 1}", False),
        ("trainer: {seed: 4294967296}", False),
        ("trainer: {steps: 2.5}", False),
        ("algorithm: {name: cp3o}", False),
        ("reward: {name: maths}", False),
        ("guard: {watch: [reward]}", False),
        ("stages: [{name: a, optimizer: {rate: 1}}]", False),
        ("stages: [{name: a, optimiser: {lr: 1}}]", False),
    ],
)
def test_the_json_schema_agrees_with_the_loader(editor, load, text, is_valid):
    assert editor(text) == is_valid
    with nullcontext() if is_valid else pytest.raises(InputError):
        load(text)


@pytest.mark.parametrize(
    ("text", "prefix"),
    [
        ("algorithm: {name: sft}\nsft: {epochs: 2}", ""),
        ("stages: [{name: a, algorithm: {name: sft}, sft: {epochs: 2}}, {name: b}]", "stages.a."),
    ],
)
def test_steps_that_lose_to_the_epochs_are_not_ignored_in_silence(load, caplog, text, prefix):
    load(text)
    config = load(text, f"{prefix}trainer.steps=3", f"{prefix}sft.epochs=null")
    first = stage_configs(config)[0]
    assert (first.trainer.steps, first.sft.epochs, caplog.text) == (3, None, "")
    load(text, f"{prefix}trainer.steps=3")
    assert f"{prefix}trainer.steps has no effect, since sft.epochs=2" in caplog.text
    assert f"add {prefix}sft.epochs=null" in caplog.text
