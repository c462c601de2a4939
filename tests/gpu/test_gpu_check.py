"""scripts/gpu_check.sh works on a CPU, each of its checks can fail, and it reports and cleans up however it ends."""

import json
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu_check import learning, marked_tests, state
from benchmarks.gpu_check.catalog import CHECKS
from benchmarks.gpu_check.context import CheckFailed, Context
from benchmarks.gpu_check.task import SMALL_MOE, Task
from megatron_rl.policy.policy import Policy
from megatron_rl.policy.weight_sync import WeightSync
from tests.support.harness import ROOT, environment, run, wait_until
from tests.support.network import on_loopback

SCRIPT = ROOT / "scripts/gpu_check.sh"
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}
FP32 = "model.dtype=float32"
MARKER = "gpu"  # The script runs each file whose text names the marker in full, and this one has no such test.


def statuses(report):
    return {name: check["status"] for name, check in report["checks"].items()}


@pytest.fixture
def context(tmp_path):
    return Context(tmp_path, [FP32])


@pytest.mark.slow
def test_every_check_passes_on_a_cpu(tmp_path):
    result = run(on_loopback(SCRIPT), cwd=tmp_path, env=ON_CPU | {"OMP_WAIT_POLICY": "passive"}, timeout=3600)
    report = json.loads((tmp_path / "gpu-check.json").read_text())
    assert result.returncode == 0, result.stdout
    expected = {"machine": "passed"} | {check.name: "passed" for check in CHECKS} | {"gpu_tests": "left out"}
    assert statuses(report) == expected


def python_without_the_project(folder):
    """An interpreter that has this one's libraries, but neither the project nor Ray."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "megatron_rl" not in entry.name and entry.name.partition("-")[0] != "ray":
            (packages / entry.name).symlink_to(entry)
    return folder / "bin/python"


@pytest.mark.long
def test_a_checkout_that_is_not_installed_resumes_and_says_what_it_left_out(tmp_path):
    variables = ON_CPU | {"PYTHON": str(python_without_the_project(tmp_path / "venv")), "PYTHONPATH": ""}
    result = run([SCRIPT, "--only", "gpu_tests,resume,ray", "--json", "out.json"], cwd=tmp_path, env=variables)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    assert statuses(report) == {"machine": "passed", "gpu_tests": "left out", "resume": "passed", "ray": "left out"}
    assert (report["passed"], report["machine"]["on_gpu"], report["versions"]["ray"]) == (True, False, None)
    assert report["left_out"]["gpu_tests"] == report["left_out"]["Transformer Engine"] == "there is no GPU"
    assert "left out    ray (not installed: ray)" in result.stdout
    assert report["checks"]["resume"]["figures"]["steps_after_resuming"] == [4, 5, 6]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.json", "venv"]


@pytest.mark.long
@pytest.mark.parametrize(
    "check",
    [learning.route_replay, learning.partial_mode, learning.async_mode, state.trainer_offload, state.optimizer_offload],
)
def test_a_check_passes(context, check):
    check(context)
    assert context.figures


@pytest.mark.long
def test_a_flat_reward_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(learning, "STEPS", 6)
    context = Context(tmp_path, [FP32, "optimizer.lr=0"])
    with pytest.raises(CheckFailed, match="must rise by"):
        learning.learn(context, Task(context), {})


@pytest.mark.long
def test_an_engine_that_misses_its_syncs_fails(context, monkeypatch):
    real = WeightSync.push
    sent = []
    monkeypatch.setattr(WeightSync, "push", lambda self: sent or sent.append(real(self)))
    task = Task(context)
    with pytest.raises(CheckFailed, match="KL between engine and trainer"):
        learning.expect_engine_to_match(context, task, task.train("run", {"trainer.steps": 3}).metrics)


@pytest.mark.long
def test_an_offload_that_loses_the_optimizers_state_fails(context, monkeypatch):
    real = Policy.offload

    def offload_and_forget(policy, keep_weights):
        if keep_weights:
            policy._workers.worker.actor._optimizer.reset_state()
        real(policy, keep_weights)

    monkeypatch.setattr(Policy, "offload", offload_and_forget)
    with pytest.raises(CheckFailed, match="differ from a plain run's"):
        state.trainer_offload(context)


def test_an_offload_that_saves_too_little_memory_fails(context):
    task = Task(context)
    fp32_bytes = (task.model / "model.safetensors").stat().st_size
    state.expect_memory_saved(context, task, 3 * fp32_bytes, 12)
    with pytest.raises(CheckFailed, match=r"saved 8\.\d bytes"):
        state.expect_memory_saved(context, task, 2 * fp32_bytes, 12)


@pytest.fixture
def speed(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from benchmarks.gpu_check import speed

    return speed


@pytest.mark.long
def test_the_benchmark_times_its_steps_and_profiles_one_more(context, speed, monkeypatch):
    from workloads import WORKLOADS, Workload, time_job

    monkeypatch.setitem(WORKLOADS, "moe", Workload(2, 2, 8, [4] * 4))
    monkeypatch.setattr(speed, "measure", time_job)  # In this process, which has imported everything.
    monkeypatch.setattr(speed, "find_spec", lambda name: None)
    monkeypatch.setattr(speed, "usable_cores", lambda: 1)
    speed.benchmark(context, SMALL_MOE | {"num_hidden_layers": 1}, steps=1)
    assert len(context.figures["ours"]["steps"]) == 1
    assert any("mm" in each["name"] for each in context.figures["profile"]["operators"]["top"])
    assert context.left_out == {"TRL": "not installed"}


def test_the_profile_counts_an_operators_own_time(speed, tmp_path):
    spans = [
        ("cpu_op", "linear", 1, 0, 10_000),
        ("cpu_op", "mm", 1, 1_000, 7_000),
        ("cpu_op", "copy", 1, 2_000, 1_000),
        ("cpu_op", "mm", 1, 10_000, 2_000),
        ("cpu_op", "backward", 2, 3_000, 4_000),
        ("kernel", "gemm", 7, 2_000, 20_000),
        ("user_annotation", "train", 1, 0, 50_000),
    ]
    events = [dict(zip(("cat", "name", "tid", "ts", "dur"), span, strict=True)) for span in spans]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": [*reversed(events), {"ph": "M"}]}))
    summary = speed.summarize_trace(tmp_path / "trace.json")
    top = [tuple(each.values()) for each in summary["operators"]["top"]]
    assert top == [("mm", 2, 8), ("backward", 1, 4), ("linear", 1, 3), ("copy", 1, 1)]
    assert summary["kernels"]["top"] == [{"name": "gemm", "calls": 1, "milliseconds": 20}]


@pytest.mark.parametrize(
    ("bodies", "failure"),
    [
        (["pass", "pytest.skip('no kernel')"], None),
        (["pass", "assert False"], "1 failed: test_1"),
        (["pytest.skip('no kernel')"], "every test was skipped"),
    ],
)
def test_the_marked_tests_are_counted(context, tmp_path, monkeypatch, bodies, failure):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    tests = tmp_path / "project/tests"
    tests.mkdir(parents=True)
    functions = [f"def test_{number}(): {body}" for number, body in enumerate(bodies)]
    (tests / "test_kernels.py").write_text(
        "\n".join(["import pytest", f"pytestmark = pytest.mark.{MARKER}", *functions])
    )
    (tests / "test_other.py").write_text("import a_library_that_is_absent")
    if failure:
        with pytest.raises(CheckFailed, match=failure):
            marked_tests.gpu_tests(context, tests)
    else:
        marked_tests.gpu_tests(context, tests)
        assert (context.figures["passed"], context.left_out) == (1, {"test_1": "no kernel"})


# These stand in for the checks, to test what runs them. Each leaves a daemon behind, as a server that is killed may.
STAND_INS = """
import os, subprocess, sys, time
from pathlib import Path
from .context import expect

def leave_a_daemon(context):
    daemon = "import subprocess; print(subprocess.Popen(['sleep', '600'], stdout=subprocess.DEVNULL).pid)"
    pid = subprocess.check_output([sys.executable, "-c", daemon], start_new_session=True)
    context.record(pids=[int(pid), os.getpid()])
    print("its last words")

def describe(context):
    context.record(on_gpu=True, transformer_engine=False, device="stand-in")
    expect("machine=broken" not in context.overrides, "no driver")

def route_replay(context):
    leave_a_daemon(context)
    expect(False, "the reward fell")

def partial_mode(context):
    leave_a_daemon(context)
    Path(os.environ["HANGING"]).touch()
    time.sleep(600)

def async_mode(context):
    leave_a_daemon(context)
    os.kill(os.getpid(), 9)

def benchmark(context):
    leave_a_daemon(context)
"""


@pytest.fixture
def with_stand_ins(tmp_path):
    """The command of a copy of the script."""
    package = tmp_path / "benchmarks/gpu_check"
    package.mkdir(parents=True)
    for source in (ROOT / "benchmarks/gpu_check").glob("*.py"):
        is_replaced = source.stem in ("machine", "learning", "speed")
        (package / source.name).write_text(STAND_INS if is_replaced else source.read_text())
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/gpu_check.sh").symlink_to(SCRIPT)
    return ["env", f"HANGING={tmp_path}/hanging", tmp_path / "scripts/gpu_check.sh", "--json", tmp_path / "out.json"]


def assert_no_process_is_left(report):
    pids = [pid for check in report["checks"].values() for pid in check["figures"].get("pids", [])]
    assert pids and not any(map(psutil.pid_exists, pids))


@pytest.mark.long
def test_checks_that_fail_crash_or_hang_stop_no_other(with_stand_ins, tmp_path):
    result = run([*with_stand_ins, "--only", "learning,partial,async,benchmark", "--deadline", 10])
    report = json.loads((tmp_path / "out.json").read_text())
    assert (result.returncode, report["passed"]) == (1, False)
    assert {name: (check["status"], check["error"]) for name, check in report["checks"].items()} == {
        "machine": ("passed", None),
        "learning": ("failed", "the reward fell"),
        "partial": ("timed out", "it did not end in 10 s"),
        "async": ("failed", "its process was killed by signal 9"),
        "benchmark": ("passed", None),
    }
    assert report["checks"]["partial"]["log_tail"] == ["its last words"]
    assert_no_process_is_left(report)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_an_interrupted_script_writes_its_file(with_stand_ins, tmp_path, number):
    with subprocess.Popen([*with_stand_ins, "--only", "partial,benchmark"], env=environment()) as process:
        wait_until((tmp_path / "hanging").exists)
        process.send_signal(number)
    report = json.loads((tmp_path / "out.json").read_text())
    assert (process.returncode, report["passed"]) == (128 + number, False)
    assert statuses(report) == {"machine": "passed", "partial": "interrupted", "benchmark": "interrupted"}
    assert_no_process_is_left(report)


def test_nothing_else_runs_on_a_machine_that_fails(with_stand_ins, tmp_path):
    result = run([*with_stand_ins, "--only", "benchmark", "machine=broken"])
    report = json.loads((tmp_path / "out.json").read_text())
    assert (result.returncode, statuses(report)) == (1, {"machine": "failed", "benchmark": "left out"})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--only", "lerning"], "there is no check called 'lerning'"),
        (["--json", "absent/out.json"], "cannot write absent/out.json"),
        (["--json", "."], "is not a regular file"),
        (["--jobs", "0"], "not a whole number above 0"),
        (["--keep", "."], "File exists"),
        (["learning"], "has no '='"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, cause):
    result = run([SCRIPT, *arguments], cwd=tmp_path)
    assert (result.returncode, cause in result.stderr, list(tmp_path.iterdir())) == (2, True, [])
