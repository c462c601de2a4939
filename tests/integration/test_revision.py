"""`model.revision`, with the hub's own client on a cache that holds two commits of one model."""

import json
import shutil

import pytest
from huggingface_hub import constants

from megatron_rl.trainer.job import train
from moe.errors import InputError
from tests.support.harness import BASE_CONFIG, as_overrides, assert_same_weights, command, configure
from tests.support.references import stored_tensors

HUB_ID = "someone/model"
COMMITS = {"main": "a" * 40, "refs/pr/1": "1" * 40}
STILL = {"optimizer.lr": 0, "trainer.steps": 1}


@pytest.fixture
def commits(tiny_model, tmp_path, monkeypatch):
    """Each revision's folder. They differ in depth."""
    repository = tmp_path / "hub" / "models--someone--model"
    folders = {}
    for layers, (name, commit) in enumerate(COMMITS.items(), 1):
        folders[name] = shutil.copytree(
            tiny_model("llama", num_hidden_layers=layers), repository / "snapshots" / commit
        )
        (repository / "refs" / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / name).write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folders


@pytest.mark.parametrize(("revision", "name"), [(None, "main"), ("refs/pr/1", "refs/pr/1"), ("1" * 40, "refs/pr/1")])
def test_a_run_starts_from_that_revision(commits, settings, revision, name):
    config = configure(HUB_ID, settings | STILL | {"model.revision": revision})
    train(config)
    assert_same_weights(stored_tensors(config.trainer.output_dir / "hf"), stored_tensors(commits[name]))


def test_later_stages_and_the_plan_follow_it(commits, settings):
    pinned = settings | STILL | {"model.revision": "refs/pr/1"}
    config = configure(HUB_ID, pinned | {"stages": [{"name": "a"}, {"name": "b"}]})
    train(config)
    tensors = stored_tensors(commits["refs/pr/1"])
    assert_same_weights(stored_tensors(config.trainer.output_dir / "hf"), tensors)
    plan = command("plan", BASE_CONFIG, *as_overrides(pinned | {"model.path": HUB_ID}), "--json")
    assert f'"parameters": {sum(each.numel() for each in tensors.values())},' in json.dumps(json.loads(plan.stdout))


def test_a_run_resumes_under_another_name_of_its_commit_only(commits, settings):
    train(configure(HUB_ID, settings | STILL | {"model.revision": "refs/pr/1"}))
    longer = settings | STILL | {"trainer.steps": 2}
    with pytest.raises(InputError, match=r"trained with model\.revision=refs/pr/1 \(this config has main\)"):
        train(configure(HUB_ID, longer | {"model.revision": "main"}))
    train(configure(HUB_ID, longer | {"model.revision": "1" * 40}))


def test_a_revision_that_cannot_apply_is_refused(commits, settings):
    with pytest.raises(InputError, match="the hub did not supply its revision v9"):
        train(configure(HUB_ID, settings | {"model.revision": "v9"}))
    with pytest.raises(InputError, match=r"model\.revision pins a model on the hub"):
        configure(commits["main"], {"model.revision": "main"})
