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
from megatron_rl.tools.report.causes import causes
from megatron_rl.tools.report.charts import overview, split_figure
from megatron_rl.tools.report.history import History
from megatron_rl.tools.report.samples import evaluation_samples, training_samples, verdict
from megatron_rl.tools.report.splits import splits
from megatron_rl.tools.report.tables import results
from megatron_rl.tracking.sample_groups import shown_groups
from tests.support.harness import ROOT, command, read_rows, write_rows

pytestmark = pytest.mark.long

HOSTILE = '\n</pre></script><img src=x onerror="window.taken=1"><a href="x">b</a> <!-- {{ 7*7 }} &amp; $x$'
ALL_DRAWN = """() => [...document.querySelectorAll(".chart")].filter(chart => chart.checkVisibility())
    .every(chart => chart.querySelector(".main-svg .xtick"))"""
CHARTS = """figures => Object.fromEntries(figures.map(figure => [
    figure.querySelector("figcaption").textContent,
    figure.querySelector(".chart").data.map(
        ({name, x, y, z, visible, line}) => ({name, x, y, z, visible, colour: line?.color}))]))"""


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
        page.wait_for_function(ALL_DRAWN)
        assert (complaints, [url for url in requests if not url.startswith(("data:", "blob:"))]) == ([], [page.url])
        page.close()

    return opened


def charts_in(page, within=None):
    """The traces of each chart that is shown, by its caption."""
    page.wait_for_function(ALL_DRAWN)
    return (within or page).locator("figure:visible").evaluate_all(CHARTS)


def points(trace):
    return dict(zip(trace["x"], trace["y"], strict=True))


def texts(within, selector):
    return within.locator(f"{selector}:visible").all_text_contents()


def write_run(folder, metrics, **files):
    """A run folder with these rows of metrics, and with further files such as `sample_groups`."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in {"metrics": metrics, **files}.items():
        write_rows(folder / f"{name.replace('_', '-')}.jsonl", rows)
    return History(folder.name, folder)


def write_evaluation(run, name, rows):
    (run / "eval" / name).mkdir(parents=True)
    write_rows(run / "eval" / name / "responses.jsonl", rows)


def evaluated(benchmark, question, response, reward, **more):
    known = {"benchmark": benchmark, "place": f"row of {question}", "messages": [{"role": "user", "content": question}]}
    return known | {"response": response, "reward": reward, **more}


def test_it_shows_what_a_run_recorded(trained, settings, report, tmp_path):
    changes = {"data.eval": settings["data.train"], "rollout.save": True, "trainer.steps": 3, "optimizer.lr": 0.01}
    changes["evaluation.temperature"] = 1
    metrics, run = trained(changes), tmp_path / "run"
    with report(run) as page:
        charts = charts_in(page)
        for title, name in {
            "Reward": "reward/mean",
            "Held-out mean reward": "eval/reward",
            "Responses with zero advantage": "train/zero_advantage",
            "Responses cut off": "rollout/truncated",
            "Responses on which a grader failed": "reward/failed",
            "Response length, in tokens": "rollout/length",
            "Entropy": "train/entropy",
            "Gradient norm": "train/grad_norm",
            "Engine against trainer, KL": "mismatch/kl",
        }.items():
            assert points(charts[title][0]) == {row["step"]: row[name] for row in metrics if name in row}
        phases = {trace["name"]: points(trace)[3] for trace in charts["Seconds in each phase"]}
        assert phases == {name: metrics[3][f"time/{name}"] for name in ("rollout", "train", "sync", "eval")}
        for step in (3, 1):
            [shown] = (each for each in charts_in(page)["Each expert's load, over an even one"] if each["visible"])
            load = np.array(read_rows(run / "routers.jsonl")[step - 1]["load"])
            np.testing.assert_allclose(shown["z"], load / load.mean(), atol=1e-3)
            page.locator(".slider-rail-touch-rect").click(position={"x": 2, "y": 8}, force=True)
            page.wait_for_function("() => [...document.querySelectorAll('.chart')].at(-1).data[0].visible")
        page.get_by_label("Phase").select_option("training")
        page.get_by_label("Step").select_option("3")
        shown = zip(*(texts(page, f".response {part}") for part in ("pre", "b", ".advantage")), strict=True)
        saved = read_rows(run / "rollouts/step_000003.jsonl")
        assert sorted(
            (text, float(reward), float(advantage.split()[1])) for text, reward, advantage in shown
        ) == sorted((row["response"], float(f"{row['reward']:.3g}"), float(f"{row['advantage']:.3g}")) for row in saved)
        assert set(texts(page, ".problem pre")) == {row["prompt"] for row in saved}
        assert " ".join(page.locator(".held").text_content().split()) == (
            "The page holds 24 of 24 training responses, from 3 of 3 steps. "
            "The page holds 40 of the 40 responses in 2 of 2 evaluations."
        )


def test_a_pipelines_stages_are_joined(trained, report, tmp_path):
    trained({"stages": [{"name": "first"}, {"name": "second-part"}]})
    with report(tmp_path / "run") as page:
        assert charts_in(page)["Reward"][0]["x"] == [1, 2, 3, 4]
        assert page.locator(".slider-label").all_text_contents()[-4:] == ["1", "2", "3", "4"]
        assert page.locator("[name=step] option").all_text_contents() == ["all", "4", "3", "2", "1"]
        assert texts(page, ".cause[data-cause=truncated] .note") == [
            "at step 2, in stage first; step 4, in stage second-part"
        ]


def test_runs_in_progress_are_overlaid_and_all_text_stays_text(report, tmp_path):
    names = ['a/<b>"x"<br> &amp;', 'b/<b>"x"<br> &amp;']
    for number, name in enumerate(names):
        (run := tmp_path / name).mkdir(parents=True)
        config = {"data": {"instruction": HOSTILE * number}, "model": {"path": HOSTILE}, "stages": []}
        (run / "config.yaml").write_text(json.dumps(config | {"trainer": {"steps": 9}}))
        domains = {f"eval/domain/{domain}/accuracy": 0.5 for domain in (HOSTILE, "other")}
        domains |= {f"eval/{HOSTILE}/avg@1": 0.5, f"reward/parts/{HOSTILE}": 1}
        rows = [{"step": 1, "reward/mean": number, **domains}, {"step": 2, "reward/mean": 0.5, "guard/tripped": number}]
        write_rows(run / "metrics.jsonl", [*rows, {"step": 3, "reward/mean": None}])
        with (run / "metrics.jsonl").open("a") as file:
            file.write('{"step": 4, "reward/m')
        response = dict.fromkeys(("text", "extracted", "reason"), HOSTILE) | {"reward": 1, "parts": {HOSTILE: 2}}
        group = dict.fromkeys(("prompt", "answer", "place", "data_source"), HOSTILE)
        write_rows(run / "sample-groups.jsonl", [{"step": 1, **group, "size": 9, "responses": [response]}])
    write_rows(run / "warnings.jsonl", [{"step": 1, "cause": HOSTILE, "message": HOSTILE}])
    event = {"step": 2, "figure": "grad_norm", "value": 40.0, "usual": 0.5, "action": "skip"}
    write_rows(run / "guard.jsonl", [event, {"step": 3, "figure": "not_finite", "action": "rollback"}])
    with report(*(tmp_path / name for name in names)) as page:
        first, second, trips = charts_in(page)["Reward"]
        assert [*map(points, (first, second, trips))] == [{1: 0, 2: 0.5, 3: None}, {1: 1, 2: 0.5, 3: None}, {2: 0.5}]
        page.locator(".chart .nsewdrag").first.hover(force=True)
        page.wait_for_selector(".hoverlayer .legendtext")
        assert [text.rpartition(" : ")[0] for text in texts(page, ".hoverlayer .legendtext")][:2] == names
        assert texts(page, "nav .run") == names
        page.get_by_label("Benchmark or source").select_option(index=1, force=True)
        page.get_by_label("Search").fill(HOSTILE.strip())
        assert texts(page, ".group .text") == [HOSTILE] * 7 * 2
        assert texts(page, ".parts") == [f"{HOSTILE} 2"] * 2
        assert texts(page, ".cause :is(b, p)") == [HOSTILE] * 2
        assert texts(page, "#results tbody bdi") == ["Training", HOSTILE]
        assert f"{HOSTILE} accuracy" in charts_in(page)
        assert page.locator("#differences td").all_text_contents() == ["data.instruction", "", HOSTILE]
        assert page.locator(".guard td").all_text_contents()[:5] == ["2", "grad_norm", "40", "0.5", "skip"]
        assert texts(page, ".size") == ["1 of 9 responses kept"] * 2
        assert "3 of 9, unfinished" in page.locator("#runs").text_content()
        assert (page.locator("body img, a[href=x]").count(), page.evaluate("window.taken")) == (0, None)


def test_a_run_stored_by_the_first_release_shows(report, tmp_path):
    with tarfile.open(ROOT / "tests/formats/1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with report(tmp_path / "run") as page:
        assert charts_in(page)["Reward"][0]["x"] == [1, 2]
        assert texts(page, ".cause") == []


def test_samples_are_searched_and_filtered(report, tmp_path):
    def group(step, prompt, source, *responses, **more):
        return {"step": step, "prompt": prompt, "data_source": source, "size": 2, "responses": responses, **more}

    def response(text, reward, **more):
        return {"text": text, "reward": reward, **more}

    # The main grader decides the verdict, whatever the other parts add.
    paid = response("a1", 0.8, outcome=1, parts={"math": 1, "length": -0.2}, advantage=0.7, extracted="Paris")
    unpaid = response("a2", 0.1, outcome=0, truncated=True, reason="no final answer")
    tied = [response("b1", 0.5), response("b2 (x+1)*", 0.5, failed=True)]
    groups = [group(1, "Capital?", "geo/eu", paid, unpaid, answer="Lutetia"), group(2, "Sum?", "math", *tied)]
    sampled = [{"step": step, "rollout/samples": 600} for step in (1, 2)]
    write_run(tmp_path / "one", sampled, sample_groups=groups)
    write_run(tmp_path / "two", sampled, sample_groups=[group(1, "Sum?", "math", response("c1", -1))])
    rows = [evaluated("aime", f"question {n}", f"e{n}", 0, answer="204", extracted=str(n)) for n in range(12)]
    rows[0] |= {"error": "the grader timed out", "transcript": "e0 with tools"}
    write_evaluation(tmp_path / "two", "step_000000", rows)
    evaluation = [f"e{n}" for n in range(12)]

    with report(tmp_path / "one", tmp_path / "two") as page:

        def found():
            return [text.split()[0] for text in texts(page, ".response > pre")]

        assert "holds 4 of 1,200 training responses, from 2 of 2 steps" in texts(page, ".held")[0]
        assert found() == ["b1", "b2", "a1", "a2", "c1", *evaluation[:7]]
        page.get_by_text("Show more groups (5 left)").click()
        assert (found()[5:], texts(page, "output")) == (evaluation, ["17 of 17 responses match."])
        for words, expected in {
            "CAPITAL": ["a1", "a2"],
            "lutetia": ["a1", "a2"],
            "paris": ["a1"],
            "no final": ["a2"],
            "timed out": ["e0"],
            "with tools": ["e0"],
            "advantage": [],
            "(x+1)*": ["b2"],
        }.items():
            page.get_by_label("Search").fill(words)
            assert found() == expected, words
        assert page.evaluate("[...CSS.highlights.get('found')].map(each => [each.startOffset, each.endOffset])") == [
            [3, 9]
        ]
        page.get_by_label("Search").fill("")
        for choices, expected in [
            ({"run": "two", "phase": "training"}, ["c1"]),
            ({"step": "1"}, ["a1", "a2", "c1"]),
            ({"source": "math"}, ["b1", "b2", "c1"]),
            ({"source": "aime", "failed": "yes"}, ["e0"]),
            ({"verdict": "partly right"}, ["b1", "b2"]),
            ({"verdict": "wrong", "phase": "training"}, ["a2", "c1"]),
            ({"truncated": "yes"}, ["a2"]),
            ({"tied": "yes"}, ["b1", "b2"]),
        ]:
            for name, value in choices.items():
                page.select_option(f"[name={name}]", value)
            assert found() == expected, choices
            for name in choices:
                page.select_option(f"[name={name}]", "")
        page.select_option("[name=verdict]", "right")
        assert texts(page, "output") == ["1 of 17 responses match."]
        assert texts(page, ".group dd") == ["Lutetia", "0.8 right advantage +0.7", "math 1, length -0.2", "Paris"]
        page.set_viewport_size({"width": 380, "height": 700})
        page.wait_for_function("() => document.documentElement.scrollWidth <= 380")


def test_many_benchmarks_are_compared_between_runs(report, tmp_path):
    def metrics(samples, accuracies):
        rows = []
        for step, accuracy in enumerate(accuracies):
            row = {"step": 10 * step, "eval/continuous": 1, "eval/accuracy": 0.1, "eval/reward": 0.2}
            for name in (f"org/set {number:02}" for number in range(14)):
                row |= {f"eval/{name}/avg@{samples}": accuracy, f"eval/{name}/pass@{samples}": 1}
                row |= {f"eval/{name}/continuous": 0, f"eval/{name}/reward": accuracy}
            rows.append(row | {"eval/bleu/avg@1": 0, "eval/bleu/continuous": 1, "eval/bleu/reward": accuracy / 2})
        return rows

    write_run(tmp_path / "a", metrics(1, [0.25, 0.75, 0.5]))
    write_run(tmp_path / "b", metrics(4, [0.5, 0.125]))
    with report(tmp_path / "a", tmp_path / "b") as page:
        table = {row.locator("th").text_content(): texts(row, "td") for row in page.locator("#results tbody tr").all()}
        assert table["org/set 07 accuracy"] == ["25.0%", "75.0% step 10", "50.0%", "50.0%", "50.0% step 0", "12.5%"]
        assert table["bleu mean reward"][:3] == ["0.125", "0.375 step 10", "0.250"]
        split = page.locator(".split", has_text="Evaluation by benchmark")
        charts = charts_in(page, split)
        assert list(charts) == ["bleu mean reward", *(f"org/set {number:02} accuracy" for number in range(11))]
        assert [*map(points, charts["org/set 03 accuracy"])] == [{0: 0.25, 10: 0.75, 20: 0.5}, {0: 0.5, 10: 0.125}]
        colours = page.locator("nav .run").evaluate_all(
            "runs => runs.map(run => run.style.getPropertyValue('--colour'))"
        )
        assert len(set(colours)) == 2
        split.get_by_text("Show all 15").click()
        assert [[trace["colour"] for trace in chart] for chart in charts_in(page, split).values()] == [colours] * 15
        split.get_by_label("Filter by name").fill("SET 13")
        split.get_by_label("Measure").select_option("pass@4")
        [(caption, [trace])] = charts_in(page, split).items()
        assert (caption, trace["name"], trace["colour"]) == ("org/set 13 pass@4", "b", colours[1])


def test_each_split_reads_its_own_metrics_whatever_the_names(tmp_path):
    row = {"step": 1, "eval/continuous": 1, "reward/parts/my/file.py:f": 0.5}
    row |= {"data_source/a/reward/reward": 1, "data_source/a/reward/length": 9, "domain/sft/loss": 2}
    row |= {"eval/domain/avg@2": 0.5, "eval/domain/continuous": 0, "eval/domain/reward": 0.5}  # A benchmark's.
    row |= {"eval/domain/x/y/accuracy": 0.25, "eval/domain/x/y/reward": 0.25}
    row |= {"eval/data_source/soft/accuracy": 0, "eval/data_source/soft/reward": 0.75}
    found = {
        (split.phase, split.by): [(curve.name, curve.label, curve.series[0][1]) for curve in split.curves]
        for split in splits([write_run(tmp_path, [row])])
    }
    assert found == {
        ("Training", "reward part"): [("my/file.py:f", "mean score", 0.5)],
        ("Training", "data source"): [("a/reward", "mean reward", 1), ("a/reward", "response length", 9)],
        ("Training", "domain"): [("sft", "loss", 2)],
        ("Evaluation", "benchmark"): [("domain", "accuracy", 0.5), ("domain", "mean reward", 0.5)],
        ("Evaluation", "data source"): [("soft", "mean reward", 0.75)],
        ("Evaluation", "domain"): [("x/y", "accuracy", 0.25), ("x/y", "mean reward", 0.25)],
    }


@pytest.mark.parametrize(
    ("row", "titles"),
    [
        ({"eval/accuracy": 0, "eval/reward": 0, "eval/continuous": 0}, ["Held-out accuracy"]),
        ({"eval/accuracy": 0, "eval/reward": -1, "eval/continuous": 0}, ["Held-out accuracy"]),
        ({"eval/accuracy": 0, "eval/reward": 0.4, "eval/continuous": 1}, ["Held-out mean reward"]),
        (
            {"eval/accuracy": 0.1, "eval/reward": 0.4, "eval/continuous": 1},
            ["Held-out mean reward", "Held-out accuracy"],
        ),
        # The first release did not say whether a reward is continuous, and kept no mean reward by benchmark.
        ({"eval/accuracy": 0, "eval/reward": 0.4, "eval/b/avg@1": 0}, ["Held-out mean reward"]),
        ({"eval/accuracy": 0.4, "eval/reward": 0.4, "eval/b/avg@1": 0.4}, ["Held-out accuracy"]),
    ],
)
def test_a_continuous_reward_is_shown_as_its_mean(tmp_path, row, titles):
    runs = [write_run(tmp_path, [{"step": 0, **row}])]
    assert [chart.title for chart in overview(runs)] == titles
    assert [f"Held-out {curve.label}" for curve, _ in results(runs)] == titles[:1]


def test_a_long_run_is_drawn_as_means_without_losing_a_spike(tmp_path):
    values = np.random.default_rng(0).random(3000)
    values[1234] = 50
    rows = [{"step": step, "reward/mean": value, "domain/d/reward": value} for step, value in enumerate(values, 1)]
    runs = [write_run(tmp_path, rows)]
    [chart] = overview(runs)
    means, every_step = chart.figure["data"]
    assert (means["x"], every_step["y"]) == (list(range(30, 3001, 30)), values.tolist())
    np.testing.assert_allclose(means["y"], values.reshape(100, 30).mean(axis=1), rtol=1e-3)
    assert split_figure(runs, splits(runs)[0].curves[0])["data"] == [means]


def test_each_cause_is_shown_once_even_from_a_stage_that_made_no_step(tmp_path):
    def warning(step, cause, message):
        return {"step": step, "cause": cause, "message": message}

    first = [warning(1, "truncated", "at 8"), warning(2, "truncated", "at 16"), warning(2, "truncated", "at 32")]
    write_run(tmp_path / "stages/1-a", [], warnings=first)
    write_run(tmp_path / "stages/2-b", [], warnings=[warning(0, "stopped", "all wrong")])
    run = write_run(tmp_path, [{"step": 2, "stage": "a", "stage_step": 2}])
    assert [(cause.headline, cause.message, cause.steps) for cause in causes(run)] == [
        ("Responses are cut off", "at 32", ["step 1, in stage a", "step 2, in stage a"]),
        ("The run stopped on an error", "all wrong", ["step 2, in stage b"]),
    ]
    resumed = write_run(tmp_path / "other", [{"step": 3}], warnings=[warning(2, "stopped", "no memory")])
    assert [cause.headline for cause in causes(resumed)] == ["The run stopped on an error, and was resumed"]


@pytest.mark.parametrize(
    ("steps", "symptom", "expected"),
    [
        (5, {}, []),
        (5, {"rollout/truncated": 0.95}, ["truncated"]),
        (4, {"rollout/truncated": 0.95}, []),
        (5, {"train/zero_advantage": 1.0}, ["tied_rewards"]),
        (5, {"train/zero_advantage": 1.0, "reward/parts/math": 0.0}, ["no_right_answer", "tied_rewards"]),
    ],
)
def test_a_run_that_recorded_no_warnings_is_judged_by_its_metrics(tmp_path, steps, symptom, expected):
    sound = {"reward/mean": 0.5, "rollout/truncated": 0.5, "train/zero_advantage": 0.5, "reward/parts/math": 0.5}
    run = write_run(tmp_path, [{"step": step + 1} | sound | symptom for step in range(steps)])
    assert [cause.name for cause in causes(run)] == expected


def test_saved_rollouts_stand_in_for_sample_groups(trained, tmp_path):
    trained({"rollout.save": True, "report.groups": 0})
    assert not (tmp_path / "run/sample-groups.jsonl").exists()
    assert command("report", tmp_path / "run").returncode == 0
    assert (tmp_path / "run/report.html").read_text().count('<div class="response"') == 2 * 8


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


def test_held_out_samples_are_the_same_whole_groups_from_all_benchmarks(tmp_path):
    for step in range(7):
        rows = [evaluated(name, f"{name}{n}", "." * 900, 0) for name in "ab" for n in range(60) for _ in range(10)]
        write_evaluation(tmp_path, f"step_{step:06}", rows)
    chosen = evaluation_samples(History("run", tmp_path), characters=4 * 48_000)
    assert [(group.step, group.row["prompt"], group.row["size"]) for group in chosen.groups] == [
        (step, f"user: {question}", 10) for step in (0, 2, 4, 6) for question in ("a0", "b0", "a1", "b1")
    ]
    assert (chosen.held, chosen.responses, chosen.chosen_steps, chosen.steps) == (16 * 8, 4 * 1200, 4, 7)


def test_the_folder_of_an_evaluation_alone_shows_its_newest_responses(tmp_path):
    for number in (9, 10):
        write_evaluation(tmp_path, f"alone_{number}", [evaluated("b", "q", str(number), 1)])
    [group] = evaluation_samples(write_run(tmp_path, [{"step": 0}]), characters=1).groups
    assert (group.step, group.responses[0]["text"]) == (0, "10")


@pytest.mark.parametrize(("context", "prompts"), [({"prompt": "saved"}, ["saved"] * 2), ({}, ["kept"])])
def test_saved_rollouts_add_groups_unless_they_lack_their_prompts(tmp_path, context, prompts):
    kept = {"step": 1, "prompt": "kept", "size": 1, "responses": [{"text": "", "reward": 0}]}
    run = write_run(tmp_path, [{"step": 1}], sample_groups=[kept])
    (tmp_path / "rollouts").mkdir()
    rows = [{"group": number, "response": "", "reward": 0, **context} for number in range(2)]
    write_rows(tmp_path / "rollouts/step_000001.jsonl", rows)
    assert [group.row["prompt"] for group in training_samples(run, characters=10_000).groups] == prompts


def test_a_wide_group_is_shown_by_its_range_and_a_long_text_by_its_ends():
    rows = [{"group": 0, "response": f"{n}{'.' * 9000}end", "reward": n} for n in (3, 0, 4, 1, 2)]
    [group] = shown_groups(rows, ReportConfig(responses=3), lambda _: "")
    assert (group["size"], [each["reward"] for each in group["responses"]]) == (5, [4, 2, 0])
    assert group["responses"][0]["text"] == f"4{'.' * 1999}\n[... 5,004 characters left out ...]\n{'.' * 1997}end"


def test_a_kept_response_has_the_main_graders_score_and_its_failure():
    rows = [{"reward": 0.8, "outcome": 1.0}, {"reward": 0.1, "outcome": 0.0, "failed": True}, {"reward": 0.0}]
    rows = [{"group": 0, "response": "", "answer": ["1/2", "0.5"], **row} for row in rows]
    [group] = shown_groups(rows, ReportConfig(), lambda _: "")
    judged = [(verdict(each), each.get("failed")) for each in group["responses"]]
    assert (group["answer"], judged) == ("1/2\n0.5", [("right", None), ("wrong", True), ("wrong", None)])
