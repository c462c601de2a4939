"""What the error for an unknown key, option or config suggests, and how the help pages read."""

import re

import pytest
from typer.main import get_command

from megatron_rl.cli import app
from megatron_rl.config import load_config
from megatron_rl.config.loading import shipped_configs
from megatron_rl.config.messages import valid_keys
from megatron_rl.config.verl import COUNTERPARTS
from moe.errors import InputError
from tests.support.harness import ROOT, command

WITHOUT_COUNTERPART = """
    data.val_batch_size data.gen_batch_size data.train_max_samples data.reward_fn_key data.truncation data.tokenizer
    data.filter_overlong_prompts data.return_raw_chat data.image_key data.validation_shuffle data.custom_cls.path
    data.apply_chat_template_kwargs.enable_thinking data.max_length data.micro_batch_size_per_gpu
    trainer.balance_batch trainer.resume_mode trainer.resume_from_path trainer.val_before_train trainer.device
    trainer.default_hdfs_dir trainer.max_critic_ckpt_to_keep trainer.log_val_generations trainer.esi_redundant_time
    algorithm.kl_ctrl.type algorithm.kl_ctrl.target_kl algorithm.use_pf_ppo critic.enable critic.strategy
    critic.model.path critic.ppo_epochs critic.shuffle critic.optim.betas critic.optim.lr_warmup_steps
    reward_model.enable reward_model.model.path reward_model.nnodes reward_model.n_gpus_per_node reward_manager.name
    actor_rollout_ref.rollout.mode actor_rollout_ref.rollout.dtype actor_rollout_ref.rollout.max_model_len
    actor_rollout_ref.actor.shuffle actor_rollout_ref.actor.optim.lr_warmup_steps_ratio actor_rollout_ref.hybrid_engine
    actor_rollout_ref.ref.megatron.tensor_model_parallel_size
    actor_rollout_ref.actor.fsdp_config.optimizer_offload ray_kwargs.ray_init.num_cpus global_profiler.steps
    rollout.min_new_tokens rollout.max_tokens rollout.min_p optimizer.warmup_steps trainer.epochs trainer.save_seconds
    parallel.dp parallel.edp trainer.offload rollout.batch_size sft.lr
"""


def error_for(*keys):
    with pytest.raises(InputError) as error:
        load_config("quickstart", [f"{key}=1" for key in keys])
    return str(error.value)


@pytest.mark.parametrize(
    "key", ["model.lora.r", "model.lora.lora_dropout", "model.lora.target_modules", "lora.rank", "model.use_lora"]
)
def test_an_unknown_key_of_lora_gets_the_list_of_its_keys(key):
    assert "The keys of model.lora are rank, alpha, targets and path" in error_for(key)


@pytest.mark.parametrize("key", ["model.lora", "model.upcycle"])
def test_a_section_that_may_be_off_says_how_to_turn_it_on(key):
    assert f"{key}={{}} turns it on with its defaults, and {key}=null turns it off" in error_for(key)


def suggested_for(key):
    found = re.search(r"key is ([\w.]*\w)", error_for(key))
    return found and found[1]


@pytest.mark.parametrize(
    ("key", "ours"),
    [
        ("actor_rollout_ref.actor.optim.lr", "optimizer.lr"),
        ("actor_rollout_ref.model.path", "model.path"),
        ("actor_rollout_ref.rollout.n", "rollout.group_size"),
        ("actor_rollout_ref.rollout.name", "rollout.engine"),
        ("actor_rollout_ref.rollout.val_kwargs.temperature", "evaluation.temperature"),
        ("actor_rollout_ref.rollout.tensor_model_parallel_size", "rollout.tp"),
        ("actor_rollout_ref.actor.megatron.tensor_model_parallel_size", "parallel.tp"),
        ("rollout.n", "rollout.group_size"),
        ("critic.optim.lr", "critic.lr"),
        ("data.train_batch_size", "rollout.prompts"),
        ("data.max_response_length", "rollout.max_new_tokens"),
        ("data.max_prompt_length", "data.max_prompt_tokens"),
        ("data.val_files", "data.eval"),
        ("trainer.total_epochs", "trainer.steps"),
        ("trainer.test_freq", "trainer.eval_every"),
        ("algorithm.adv_estimator", "algorithm.name"),
        ("algorithm.lam", "algorithm.gae_lambda"),
        ("rollout.groupsize", "rollout.group_size"),
        ("rollout.max-new-tokens", "rollout.max_new_tokens"),
        ("critic.learning_rate", "critic.lr"),
        ("seed", "trainer.seed"),
        ("trainer.weight_decay", "optimizer.weight_decay"),
    ],
)
def test_the_suggestion_has_the_same_meaning(key, ours):
    assert suggested_for(key) == ours


def test_a_key_without_a_counterpart_gets_no_suggestion():
    assert {key: ours for key in WITHOUT_COUNTERPART.split() if (ours := suggested_for(key))} == {}


def test_every_key_of_an_unknown_section_gets_a_line():
    lines = error_for("actor_rollout_ref.rollout.n", "actor_rollout_ref.actor.optim.lr").splitlines()
    assert [line.split()[-1] for line in lines] == ["rollout.group_size", "optimizer.lr"]


def test_the_manual_shows_the_table_that_errors_use():
    section = (ROOT / "docs/migrating.md").read_text().partition("## verl's keys")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(.*?)` \| `(.*?)` \| (.*?) ?\|$", section, re.MULTILINE)
    assert [(key, tuple(theirs.split("`, `")), note) for key, theirs, note in rows] == list(COUNTERPARTS)
    named = {key for each in COUNTERPARTS for key in re.findall(r"[a-z]+\.[a-z_]{2,}", f"{each.key} {each.note}")}
    assert named <= set(valid_keys())


def test_no_help_page_shows_a_python_type():
    def commands(group, words):
        yield words
        for name, member in getattr(group, "commands", {}).items():
            yield from commands(member, [*words, name])

    pages = {" ".join(words): command(*words, "--help").stdout for words in commands(get_command(app), [])}
    assert {name: types for name, page in pages.items() if (types := re.findall(r"<\w.*>", page))} == {}
    assert re.search(r"--gpus +N .*--memory +GIB ", pages["plan"], re.DOTALL)
    assert re.search(r"--output +-o +PATH ", pages["data dedupe"])
    assert "bfloat16|float32" in pages["export"]


@pytest.mark.parametrize(
    ("words", "usage"),
    [("train", "{CONFIG} [KEY=VALUE]"), ("score", "FILE KEY=VALUE"), ("data dedupe", "SOURCE KEY=VALUE")],
)
def test_the_short_option_prints_the_help_too(words, usage):
    result = command(*words.split(), "-h")
    assert result.returncode == 0 and usage in result.stdout


@pytest.mark.parametrize(
    ("words", "key"),
    [
        ("train quickstart --trainer.steps=3", "trainer.steps"),
        ("train quickstart --lr 1e-3", "optimizer.lr"),
        ("plan quickstart --learning-rate 1e-3", "optimizer.lr"),
        ("train quickstart --output-dir out", "trainer.output_dir"),
        ("data show rows.jsonl --data.prompt-field task", "data.prompt_field"),
    ],
)
def test_a_key_given_as_an_option_is_shown_as_an_override(words, key):
    result = command(*words.split())
    assert result.returncode == 2 and result.stderr.endswith(f"so write {key}=VALUE\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train quickstart --fast", "No such option: --fast"),
        ("train quickstart --model x", "No such option: --model"),
        ("report runs --lr 1", "No such option: --lr"),  # It takes no overrides.
        ("plan quickstart --gpus", "requires an argument"),
    ],
)
def test_other_mistakes_in_options_keep_their_own_error(words, message):
    result = command(*words.split())
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("confg.yaml", ". Did you mean config.yaml?"),
        ("config.yml", ". Did you mean config.yaml?"),
        ("project/min.yaml", ". Did you mean project/mine.yaml?"),
        ("quikstart", ". Did you mean quickstart?"),
        ("project", ", but a folder. Name a YAML file, such as project/mine.yaml"),
        ("empty", ", but a folder. Name a YAML file"),
        ("model.path=Qwen/Qwen3-0.6B", ". Name a config first, and put the overrides after it"),
        ("nowhere/other.yaml", f" ({', '.join(shipped_configs())})"),
    ],
)
def test_a_config_that_is_not_found_comes_with_what_was_likely_meant(tmp_path, monkeypatch, name, advice):
    monkeypatch.chdir(tmp_path)
    for folder in ("project", "empty"):
        (tmp_path / folder).mkdir()
    for file in ("config.yaml", "project/mine.yaml"):
        (tmp_path / file).touch()
    assert command("train", name).stderr == f"Error: {name} is neither a file nor a shipped config{advice}\n"
