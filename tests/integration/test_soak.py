"""The soak's audit, on a real run whose folder is then doctored. test_soak_runs.py runs the soak itself."""

import re
import shutil
from functools import cache

import pytest
import yaml

from benchmarks.soak.audit import audit
from benchmarks.soak.faults import draw_faults
from benchmarks.soak.task import write_task
from benchmarks.soak.watch import Watch
from megatron_rl.checkpoints.state import read_header, read_parts, write_state
from megatron_rl.checkpoints.store import CheckpointStore
from megatron_rl.config import load_config
from megatron_rl.experience.generated import GeneratedRollouts
from megatron_rl.policy.policy import Policy
from megatron_rl.policy.weight_sync import WeightSync
from megatron_rl.trainer.job import train
from tests.support.harness import read_rows, write_rows

pytestmark = pytest.mark.long

STEPS = 8


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    """The soak's job without faults, in this process and on the embedded engine."""

    @cache
    def make(mode):
        folder = tmp_path_factory.mktemp(mode) / "soak"
        write_task(folder, mode, seed=0, hang_seconds=60)
        settings = yaml.safe_load((folder / "job.yaml").read_text())
        del settings["launcher"], settings["parallel"]
        for key in ("engine", "engines", "hang_seconds", "timeout_seconds", "max_restarts"):
            del settings["rollout"][key]
        settings["rollout"]["max_staleness"] = 1
        settings["trainer"] |= {"steps": STEPS, "save_every": 4}
        (folder / "job.yaml").write_text(yaml.safe_dump(settings))
        train(load_config(folder / "job.yaml", []))
        write_rows(folder / "journal.jsonl", [{"kind": "plan", "faults": 0}, {"kind": "end", "seconds": 1}])
        (folder / "output.log").touch()
        return folder

    return make


@pytest.mark.parametrize(("mode", "rare_fate"), [("partial", "retired"), ("async", "over_budget")])
def test_the_audit_passes_an_honest_run_and_finds_its_counts(honest, mode, rare_fate):
    figures, problems = audit(honest(mode))
    assert problems == []
    last = read_rows(honest(mode) / "run/metrics.jsonl")[-1]
    for name in ("drawn", "trained", "filtered", rare_fate):
        assert figures[f"prompts {name}"] == last[f"prompts/{name}"] > 0
    assert figures["tokens compared with transformers"] > 50


def edit(path, change):
    """`change` gives a file's new rows, or changes them in place."""
    rows = read_rows(path)
    write_rows(path, change(rows) or rows)


def edit_state(folder, change):
    checkpoint = folder / f"run/checkpoints/step_{STEPS:06}"
    parts = read_parts(checkpoint)
    change(parts)
    write_state(checkpoint, read_header(checkpoint), parts)


def rollouts(folder, step):
    return folder / f"run/rollouts/step_{step:06}.jsonl"


def edit_metrics(index, changes):
    return lambda folder: edit(folder / "run/metrics.jsonl", lambda rows: rows[index].update(changes))


def train_a_prompt_twice(folder):
    edit(rollouts(folder, 3), lambda rows: read_rows(rollouts(folder, 2))[:4] + rows[4:])


def keep_a_trained_prompt_in_the_buffer(folder):
    number = read_rows(rollouts(folder, STEPS))[0]["group"]
    edit_state(folder, lambda parts: parts["source"]["pool"]["groups"][0].update(number=number))


def untie_the_filtered_groups(folder):
    edit(folder / "graded.jsonl", lambda rows: [row | {"reward": number} for number, row in enumerate(rows)])


def miss_a_sync(folder):
    """The tokens of step 4's weights were sampled with other weights of the run."""
    shutil.rmtree(folder / "run/checkpoints/step_000004")
    shutil.copytree(folder / f"run/checkpoints/step_{STEPS:06}", folder / "run/checkpoints/step_000004")


def leave_a_process(folder):
    problem = {"kind": "problem", "seconds": 1, "text": "the job left processes behind: ray::_Member"}
    edit(folder / "journal.jsonl", lambda rows: [*rows, problem])


DOCTORED = {
    r"prompt \d+ was trained in step 2 and trained in step 3": train_a_prompt_twice,
    r"prompt \d+ was trained in step 8 and in_pool in step 8": keep_a_trained_prompt_in_the_buffer,
    r"counts \d+ prompts as retired": lambda f: edit_state(f, lambda parts: parts["source"]["pool"]["groups"].pop(0)),
    r"counts \d+ prompts as trained": lambda f: edit(rollouts(f, 5), lambda rows: rows[4:]),
    r"counts \d+ prompts as filtered": untie_the_filtered_groups,
    r"step 2 logs prompts/trained=0": edit_metrics(1, {"prompts/trained": 0}),
    r"by step 1 the run had retired 1 prompts": edit_metrics(0, {"prompts/retired": 1}),
    r"in step 5 has 3 responses": lambda f: edit(rollouts(f, 5), lambda rows: rows[1:]),
    r"is not the data's": lambda f: edit(f / "rows.jsonl", lambda rows: rows[1:] + rows[:1]),
    r"tokens that are \[.*5\] steps old": lambda f: edit(rollouts(f, 7), lambda rows: rows[0].update(versions=[1])),
    r"metrics.jsonl should .*\{3: 2\}": lambda f: edit(f / "run/metrics.jsonl", lambda rows: rows[:3] + rows[2:]),
    r"metrics.jsonl should .*\{8: 0\}": lambda f: edit(f / "run/metrics.jsonl", lambda rows: rows[:-1]),
    r"9 updates in 8 steps": lambda f: edit_state(f, lambda parts: parts["policy"].update(updates=9)),
    r"step 3 trained on 7 tokens": edit_metrics(2, {"train/tokens": 7}),
    r"step 3 has mismatch/kl=0.1": edit_metrics(2, {"mismatch/kl": 0.1}),
    r"a log-prob from the weights of step 4": miss_a_sync,
    r"left processes behind": leave_a_process,
    r"broke off after 0 of 50": lambda f: edit(f / "journal.jsonl", lambda rows: rows[0].update(faults=50)),
}


@pytest.mark.parametrize("problem", DOCTORED)
def test_the_audit_fails_a_doctored_run(honest, tmp_path, problem):
    folder = shutil.copytree(honest("partial"), tmp_path / "soak")
    DOCTORED[problem](folder)
    assert re.search(problem, "\n".join(audit(folder).problems))


def test_only_the_last_attempt_at_a_step_counts(honest, tmp_path):
    folder = shutil.copytree(honest("partial"), tmp_path / "soak")
    superseded = {"attempt": "killed", "step": 5, "row": 0, "reward": 0.5}
    edit(folder / "graded.jsonl", lambda rows: [superseded, *rows])
    assert audit(folder).problems == []


def test_fifty_faults_have_every_kind_and_moment_and_follow_from_the_seed():
    faults = draw_faults(50, seed=1)
    assert faults == draw_faults(50, seed=1) != draw_faults(50, seed=2)
    for part in (lambda fault: (fault.target, fault.signal), lambda fault: fault.moment):
        assert set(map(part, faults)) == set(map(part, draw_faults(5000, seed=3)))


def test_the_watch_tells_each_phase_of_a_real_run(trained, tmp_path, monkeypatch):
    watch, seen = Watch(tmp_path / "run"), []

    def look_before(kind, method):
        original = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda *args: seen.append((watch.step(), watch.phase())) or original(*args))

    look_before(GeneratedRollouts, "collect")
    look_before(Policy, "train")
    look_before(WeightSync, "push")
    look_before(CheckpointStore, "publish")
    trained({"rollout.save": True})
    phases = ["rollout", "update", "sync"]
    assert seen[1:] == [(step, phase) for step in (0, 1) for phase in phases] + [(2, "save")]
