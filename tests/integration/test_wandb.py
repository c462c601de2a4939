"""Weights & Biases, with the real library, offline and in a network that has only loopback."""

import json
import struct
import sys

import numpy as np
import pytest

from megatron_rl.tracking.reporter import check_trackers
from megatron_rl.tracking.sample_selector import SampleSelector
from megatron_rl.trainer.job import train
from megatron_rl.utils.errors import ConfigError
from rollout.types import Sample
from tests.support.forked import forked_cli
from tests.support.harness import BASE_CONFIG, as_overrides, configure, read_rows

BLOCK, HEADER = 32768, 7


def records(folder):
    """An offline run is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        yield from map(Record.FromString, entries(file))


def entries(file):
    content, at, pending = file.read_bytes(), HEADER, b""
    while at < len(content):
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pending += content[at + HEADER : at + HEADER + length]
        at += HEADER + length
        at += -at % BLOCK if -at % BLOCK < HEADER else 0
        if kind in (1, 4):  # A whole record, or its last part.
            yield pending
            pending = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.parametrize("offline", [True, False], ids=["offline", "no-key"])
@pytest.mark.long
def test_metrics_config_and_samples_are_logged(tiny_model, settings, tmp_path, offline):
    settings |= {"model.path": tiny_model("llama"), "rollout.save": True, "wandb": {"offline": offline, "samples": 4}}
    variables = {"USE_WANDB": "true", "HOME": str(tmp_path), "WANDB_API_KEY": ""}
    result = forked_cli("train", BASE_CONFIG, *as_overrides(settings), env=variables)
    assert result.returncode == 0, result.stderr
    assert ("logging offline" in result.stdout) != offline
    logged = list(records(tmp_path / "run"))
    history = [as_dict(record.history.item) for record in logged if record.HasField("history")]
    for expected, actual in zip(read_rows(tmp_path / "run/metrics.jsonl"), history, strict=True):
        assert expected.items() <= actual.items()
        assert actual["_step"] == expected["step"]
    start = next(record.run for record in logged if record.HasField("run"))
    assert (start.project, as_dict(start.config.update)["rollout"]["group_size"]) == ("megatron-rl", 4)
    [table] = (json.loads(file.read_text()) for file in tmp_path.glob("run/wandb/offline-run-*/**/*.table.json"))
    saved = read_rows(tmp_path / "run/rollouts/step_000001.jsonl")[::2]
    assert [row[3:] for row in table["data"]] == [[sample["response"], sample["reward"]] for sample in saved]
    assert all(row[2].startswith("user say ") for row in table["data"])


@pytest.mark.long
def test_a_resumed_run_logs_to_the_same_run(tiny_model, settings, tmp_path):
    settings |= {"model.path": tiny_model("llama"), "wandb": {"enabled": True, "offline": True}}
    settings["wandb"] |= {"entity": "lab", "name": "mine", "samples_every": 2}
    for steps in (1, 2):
        overrides = as_overrides(settings | {"trainer.steps": steps})
        assert forked_cli("train", BASE_CONFIG, *overrides, env={"HOME": str(tmp_path)}).returncode == 0
    logged = list(records(tmp_path / "run"))
    starts = [record.run for record in logged if record.HasField("run")]
    assert {(each.run_id, each.entity, each.display_name) for each in starts} == {(starts[0].run_id, "lab", "mine")}
    assert len([*tmp_path.glob("run/wandb/offline-run-*/**/*.table.json")]) == 2
    assert [as_dict(record.history.item)["_step"] for record in logged if record.HasField("history")] == [1, 2]


@pytest.mark.long
def test_each_stage_is_a_run_of_its_own_under_one_wandb_run_id(tiny_model, settings, tmp_path):
    settings |= {"model.path": tiny_model("llama"), "wandb": {"enabled": True, "offline": True}, "trainer.steps": 1}
    settings["stages"] = [{"name": "math"}, {"name": "code"}]
    variables = {"HOME": str(tmp_path), "WANDB_RUN_ID": "mine", "WANDB_NAME": "trial"}
    result = forked_cli("train", BASE_CONFIG, *as_overrides(settings), env=variables)
    assert result.returncode == 0, result.stderr
    logged = [record for folder in sorted(tmp_path.glob("run/stages/*")) for record in records(folder)]
    starts = {(record.run.run_id, record.run.display_name) for record in logged if record.HasField("run")}
    assert starts == {("mine-1-math", "trial/math"), ("mine-2-code", "trial/code")}


def test_its_failure_does_not_stop_training(tiny_model, settings, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    train(configure(tiny_model("llama"), settings | {"wandb.enabled": True}))
    assert "training goes on without it" in capsys.readouterr().out
    assert (tmp_path / "run/hf/model.safetensors").exists()


def test_it_is_off_by_default_and_use_wandb_decides(monkeypatch):
    default, enabled = configure("m"), configure("m", {"wandb.enabled": True})
    for word, expected in [("", (False, True)), ("1", (True, True)), ("False", (False, False))]:
        monkeypatch.setenv("USE_WANDB", word)
        assert (default.wandb.is_on, enabled.wandb.is_on) == expected
    monkeypatch.setenv("USE_WANDB", "perhaps")
    with pytest.raises(ConfigError, match="USE_WANDB is 'perhaps'"):
        check_trackers(default)


def test_the_table_and_the_report_each_follow_their_own_keys():
    settings = {"trainer.steps": 7, "report": {"groups": 1, "every": 3}, "wandb": {"samples": 3, "samples_every": 2}}
    selector = SampleSelector(configure("m", settings), None)
    ids = np.ones(1, np.int32)
    samples = [Sample(number // 4, ids, ids, number, text=str(number)) for number in range(12)]
    assert [step for step in range(1, 8) if selector.groups(step, samples, [0] * 12, {})] == [1, 3, 6, 7]
    assert [step for step in range(1, 8) if selector.table(step, samples)] == [1, 2, 4, 6]
    assert selector.table(2, samples) == [[2, 0, "", "0", 0], [2, 1, "", "4", 4], [2, 2, "", "8", 8]]
    assert [len(selector.table(2, samples[:count])) for count in range(6)] == [0, 1, 2, 3, 3, 3]
    assert SampleSelector(configure("m", {"wandb.samples": 0}), None).table(1, samples) == []
