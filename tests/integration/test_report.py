"""The report, in Chromium: what it draws is read back from the page, and compared with the run's files."""

import json
import os
import shutil
import tarfile
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from megatron_rl.config.tracking import ReportConfig
from megatron_rl.tools.report.history import History
from megatron_rl.tracking.sample_groups import shown_groups
from tests.support.harness import ROOT, command, read_rows, write_rows

pytestmark = pytest.mark.long

HOSTILE = '\n</pre></script><img src=x onerror="window.taken=1"><a href="x">b</a> <!-- {{ 7*7 }} &amp; $x$'
CHARTS = """() => Object.fromEntries([...document.querySelectorAll("figure")].map(figure => [
    figure.querySelector("figcaption").textContent,
    figure.querySelector(".chart").data.map(({name, x, y, z, visible}) => ({name, x, y, z, visible}))]))"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:  # It ends with the module, since it keeps an event loop running.
        yield playwright.chromium.launch(executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def report(browser, tmp_path):
    @contextmanager
    def opened(*runs):
        result = command("report", *runs, "-o", tmp_path / "page.html")
        assert result.returncode == 0, result.stderr
        page, complaints, requests = browser.new_page(offline=True), [], []
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        yield page
        assert page.locator(".chart").count() == page.locator(".chart:has(.main-svg .xtick)").count()
        assert (complaints, [url for url in requests if not url.startswith(("data:", "blob:"))]) == ([], [page.url])
        page.close()

    return opened


def points(trace):
    return dict(zip(trace["x"], trace["y"], strict=True))


def test_it_shows_what_a_run_recorded(trained, settings, report, tmp_path):
    changes = {"data.eval": settings["data.train"], "rollout.save": True, "trainer.steps": 3, "optimizer.lr": 0.01}
    metrics, run = trained(changes), tmp_path / "run"
    with report(run) as page:
        charts = page.evaluate(CHARTS)
        for title, name in {
            "Reward": "reward/mean",
            "Held-out accuracy": "eval/accuracy",
            "Response length, in tokens": "rollout/length",
            "Entropy": "train/entropy",
            "Gradient norm": "train/grad_norm",
            "Engine against trainer, KL": "mismatch/kl",
        }.items():
            assert points(charts[title][0]) == {row["step"]: row[name] for row in metrics if name in row}
        phases = {trace["name"]: points(trace)[3] for trace in charts["Seconds in each phase"]}
        assert phases == {name: metrics[3][f"time/{name}"] for name in ("rollout", "train", "sync", "eval")}
        for step in (3, 1):
            [shown] = (
                each for each in page.evaluate(CHARTS)["Each expert's load, over an even one"] if each["visible"]
            )
            load = np.array(read_rows(run / "routers.jsonl")[step - 1]["load"])
            np.testing.assert_allclose(shown["z"], load / load.mean(), atol=1e-3)
            page.locator(".slider-rail-touch-rect").click(position={"x": 2, "y": 8}, force=True)
            page.wait_for_function("() => [...document.querySelectorAll('.chart')].at(-1).data[0].visible")
        training = page.locator("h3:text('Training samples') ~ details[open]").first
        texts = [cell.text_content() for cell in training.locator(".response pre").all()]
        rewards = [float(cell.text_content()) for cell in training.locator(".response b").all()]
        saved = [
            (row["response"], float(f"{row['reward']:.3g}")) for row in read_rows(run / "rollouts/step_000003.jsonl")
        ]
        assert sorted(zip(texts, rewards, strict=True)) == sorted(saved)
        assert "user say " in training.locator(".prompt pre").first.text_content()
        assert page.locator("h3:text('Held-out samples') ~ details > summary").all_text_contents() == [
            "Step 0",
            "Step 3",
        ]


def test_a_pipelines_stages_are_joined(trained, report, tmp_path):
    trained({"stages": [{"name": "first"}, {"name": "second-part"}]})
    with report(tmp_path / "run") as page:
        assert page.evaluate(CHARTS)["Reward"][0]["x"] == [1, 2, 3, 4]
        assert page.locator(".slider-label").all_text_contents()[-4:] == ["1", "2", "3", "4"]
        assert page.locator("section summary").all_text_contents() == [f"Step {step}" for step in (1, 2, 3, 4)]


def test_runs_in_progress_are_overlaid_and_all_text_stays_text(report, tmp_path):
    names = ['a/<b>"x"<br> &amp;', 'b/<b>"x"<br> &amp;']
    for number, name in enumerate(names):
        (run := tmp_path / name).mkdir(parents=True)
        config = {"data": {"instruction": HOSTILE * number}, "model": {"path": HOSTILE}, "stages": []}
        (run / "config.yaml").write_text(json.dumps(config | {"trainer": {"steps": 9}}))
        domains = {f"eval/domain/{domain}/accuracy": 0.5 for domain in (HOSTILE, "other")}
        rows = [{"step": 1, "reward/mean": number, **domains}, {"step": 2, "reward/mean": 0.5, "guard/tripped": number}]
        write_rows(run / "metrics.jsonl", [*rows, {"step": 3, "reward/mean": None}])
        with (run / "metrics.jsonl").open("a") as file:
            file.write('{"step": 4, "reward/m')
        responses = [{"text": HOSTILE, "reward": 1, "truncated": False}]
        write_rows(run / "sample-groups.jsonl", [{"step": 1, "prompt": HOSTILE, "size": 9, "responses": responses}])
    event = {"step": 2, "figure": "grad_norm", "value": 40.0, "usual": 0.5, "action": "skip"}
    write_rows(run / "guard.jsonl", [event, {"step": 3, "figure": "not_finite", "action": "rollback"}])
    with report(*(tmp_path / name for name in names)) as page:
        first, second, trips = page.evaluate(CHARTS)["Reward"]
        assert [*map(points, (first, second, trips))] == [{1: 0, 2: 0.5, 3: None}, {1: 1, 2: 0.5, 3: None}, {2: 0.5}]
        assert page.locator("figure").first.locator(".legendtext").all_text_contents() == names
        assert page.locator("pre").all_text_contents() == [HOSTILE] * 4
        assert page.locator("#differences td").all_text_contents() == ["data.instruction", "", HOSTILE]
        assert page.locator(".guard td").all_text_contents()[:5] == ["2", "grad_norm", "40", "0.5", "skip"]
        assert page.locator(".prompt td").first.text_content() == "1 of 9 shown"
        assert "3 of 9, unfinished" in page.locator("#runs").text_content()
        assert (page.locator("body img, a[href=x]").count(), page.evaluate("window.taken")) == (0, None)


def test_a_run_stored_by_the_first_release_shows(report, tmp_path):
    with tarfile.open(ROOT / "tests/formats/1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with report(tmp_path / "run") as page:
        assert page.evaluate(CHARTS)["Reward"][0]["x"] == [1, 2]


def test_saved_rollouts_stand_in_for_sample_groups(trained, tmp_path):
    trained({"rollout.save": True, "report.groups": 0})
    assert not (tmp_path / "run/sample-groups.jsonl").exists()
    assert command("report", tmp_path / "run").returncode == 0
    assert (tmp_path / "run/report.html").read_text().count('<tr class="response">') == 2 * 8


def test_what_is_no_run_or_no_report_is_refused(tmp_path):
    (run := tmp_path / "runs/a").mkdir(parents=True)
    (run / "metrics.jsonl").touch()
    (notes := tmp_path / "notes.html").write_text("mine")
    os.mkfifo(pipe := tmp_path / "pipe.html")
    for arguments, message in [
        ([tmp_path / "runs"], f"It holds runs, such as {run}"),
        ([run / "metrics.jsonl"], "is no run folder: it is a file"),
        ([run, tmp_path / "b"], "does not exist"),
        ([run, "-o", notes], "is no report, so it is left alone"),
        ([run, "-o", f"{notes}/"], "cannot make the report"),
        ([run, "-o", pipe], "is no report, so it is left alone"),
    ]:
        result = command("report", *arguments)
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert (notes.read_text(), pipe.is_fifo()) == ("mine", True)
    assert [command("report", run).returncode for _ in range(2)] == [0, 0]
    assert "no step yet" in (run / "report.html").read_text()


def test_a_folder_gets_the_report_inside_it(tmp_path):
    write_rows(tmp_path / "metrics.jsonl", [])
    (tmp_path / "old").mkdir()
    for folder in ("old", "new/"):
        assert command("report", tmp_path, "-o", f"{tmp_path}/{folder}").returncode == 0
        assert [path.name for path in (tmp_path / folder).iterdir()] == ["report.html"]


def test_a_link_to_a_report_stays_a_link(tmp_path):
    write_rows(tmp_path / "metrics.jsonl", [])
    assert command("report", tmp_path).returncode == 0
    (link := tmp_path / "link.html").symlink_to("report.html")
    write_rows(tmp_path / "metrics.jsonl", [{"step": 1, "reward/mean": 0.5}])
    assert command("report", tmp_path, "-o", link).returncode == 0
    assert (link.is_symlink(), "no step yet" in (tmp_path / "report.html").read_text()) == (True, False)


def test_damaged_lines_are_counted_but_not_one_that_is_being_written(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1,}\n{"step": "2"}\n{"step": 3}\n{"step": 4, "rew')
    assert command("report", tmp_path).returncode == 0
    assert "since they cannot be read: 2<" in (tmp_path / "report.html").read_text()


def test_held_out_samples_are_whole_groups_from_all_benchmarks(tmp_path):
    rows = [
        {"benchmark": name, "place": f"row {n}", "messages": [{"role": "user", "content": name}], "sample": sample}
        for name in "ab"
        for n in range(60)
        for sample in range(10)
    ]
    (folder := tmp_path / "eval/step_000000").mkdir(parents=True)
    write_rows(folder / "responses.jsonl", [row | {"response": "", "reward": 0} for row in rows])
    [(_, groups)] = History("run", tmp_path).evaluated_groups()
    assert [(group["prompt"], group["size"]) for group in groups] == [("user: a", 10)] * 3 + [("user: b", 10)] * 3


def test_a_wide_group_is_shown_by_its_range_and_a_long_text_by_its_ends():
    rows = [{"group": 0, "response": f"{n}{'.' * 9000}end", "reward": n} for n in (3, 0, 4, 1, 2)]
    [group] = shown_groups(rows, ReportConfig(responses=3), lambda _: "")
    assert (group["size"], [each["reward"] for each in group["responses"]]) == (5, [4, 2, 0])
    assert group["responses"][0]["text"] == f"4{'.' * 1999}\n[... 5,004 characters left out ...]\n{'.' * 1997}end"
