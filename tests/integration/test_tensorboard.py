"""TensorBoard, read back with its own loader and its own Markdown renderer."""

import html
import re
import shutil
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from megatron_rl.tracking.tensorboard_log import TensorBoardLog
from megatron_rl.utils.errors import ConfigError
from tests.support.harness import configure, read_rows

ON = {"tensorboard.enabled": True}


def events(run):
    return EventAccumulator(str(run / "tensorboard")).Reload()


def test_it_is_off_by_default_and_catches_up_when_turned_on(trained, tmp_path):
    trained()
    assert not (tmp_path / "run/tensorboard").exists()
    metrics, logged = trained(ON | {"trainer.steps": 3}), events(tmp_path / "run")
    for name in metrics[0].keys() - {"step"}:
        assert {each.step: each.value for each in logged.Scalars(name)} == pytest.approx(
            {row["step"]: row[name] for row in metrics}, rel=1e-6
        )
    layers = read_rows(tmp_path / "run/routers.jsonl")[-1]
    assert logged.Scalars("router_imbalance/layer_00")[-1].value == pytest.approx(layers["imbalance"][0], rel=1e-5)


def test_steps_that_are_made_again_show_once(trained, tmp_path):
    trained(ON | {"trainer.steps": 3, "trainer.save_every": 1, "trainer.keep_checkpoints": 3})
    for lost in ("hf", "checkpoints/step_000003", "checkpoints/step_000002"):
        shutil.rmtree(tmp_path / "run" / lost)
    metrics = trained(ON | {"trainer.steps": 3, "optimizer.lr": 0.5})
    logged = [(each.step, each.value) for each in events(tmp_path / "run").Scalars("train/lr")]
    assert logged == [(1, pytest.approx(metrics[0]["train/lr"])), (2, 0.5), (3, 0.5)]


def test_a_models_text_stays_text(tmp_path):
    text = "```\n# Title\r<img src=x onerror=alert(1)>\n\n![a](http://b/c) **bold**\n[link]: http://d\n~~~"
    with TensorBoardLog(configure("m", ON | {"trainer.output_dir": tmp_path})).running([]) as log:
        log.record({"step": 1}, [{"prompt": text, "responses": [{"text": text, "reward": 1}]}])
    [event] = events(tmp_path).Tensors("samples/0/text_summary")
    page = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert set(re.findall(r"<(\w+)", page)) == {"p", "pre", "code"}
    shown = re.findall("<code>(.*?)\n</code>", page, re.DOTALL)
    assert [*map(html.unescape, shown)] == [text.replace("\r", "\n")] * 2


def test_its_failure_does_not_stop_training(trained, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tensorboard").touch()
    assert len(trained(ON)) == 2
    assert "TensorBoard failed, and training goes on" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("library", "changes", "extra"),
    [
        ("tensorboard", ON, "tensorboard"),
        ("ray", {"launcher.name": "ray"}, "ray"),
        ("sglang", {"rollout.engine": "sglang"}, "sglang(-cpu)?"),
        ("reasoning_gym", {"data.train": "reasoning-gym:leg_counting"}, "gym"),
    ],
)
def test_a_missing_extra_is_named_with_its_install_command(trained, tmp_path, monkeypatch, library, changes, extra):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ConfigError, match=rf"{re.escape(sys.executable)} -m pip install 'megatron-rl\[{extra}\]'"):
        trained(changes, family="llama")
    assert not (tmp_path / "run").exists()
