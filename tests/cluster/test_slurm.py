"""`megatron-rl submit` and the example scripts. The real Slurm needs root."""

import os
import re
import shlex
import shutil
import sys

import pytest

from megatron_rl.config import load_config
from megatron_rl.launch.preflight import check_job
from megatron_rl.launch.slurm import job_script
from megatron_rl.launch.slurm_ray import allocation_arguments
from megatron_rl.runtime.layout import trainer_ranks
from megatron_rl.trainer.job import train
from megatron_rl.utils.errors import ConfigError
from megatron_rl.workers import server_args
from rollout.sglang.resolver import Resolution
from tests.support.forked import forked_cli
from tests.support.harness import (
    BASE_CONFIG,
    REWARDS,
    ROOT,
    as_overrides,
    assert_same_weights,
    cli,
    command,
    configure,
    read_rows,
    run,
)
from tests.support.network import NODE_1_ADDRESS
from tests.support.references import stored_tensors
from tests.support.slurm_cluster import on_cluster

HOSTILE = 'it\'s $(touch pwned) `touch pwned` "50%j" #; touch pwned'
SUBMIT = [sys.executable, "-m", "megatron_rl", "submit", BASE_CONFIG]
TWO_NODES = {"cluster": {"nodes": 2, "gpus_per_node": 0}}
LAUNCHERS = {"torchrun": {}, "ray": {"launcher.name": "ray", "slurm.cpus_per_node": 1, "slurm.options.mem": "4G"}}


@pytest.fixture
def on_slurm(tmp_path):
    if os.geteuid() != 0 or not shutil.which("slurmd", path="/usr/sbin"):
        pytest.skip("needs root, and Debian's slurm-wlm and munge")

    def launch(*commands, ending="COMPLETED"):
        script = " && ".join(shlex.join(map(str, command)) for command in commands)
        result = run(on_cluster(tmp_path / "slurm", "bash", "-c", script), env={"CUDA_VISIBLE_DEVICES": ""})
        logs = "\n".join(f"{log}:\n{log.read_text()[-3000:]}" for log in tmp_path.rglob("[0-9]*.log"))
        ends = re.findall(r"ended: \d+ (.*)", result.stdout)
        assert ends == [f"{ending} 2"] * len(commands), result.stdout + result.stderr + logs

    return launch


@pytest.fixture
def job(tiny_model, settings, tmp_path):
    """The settings of a two-rank job, and the weights that it must end with."""
    common = settings | {"model.path": tiny_model("ling_lite"), "optimizer": {"name": "sgd", "lr": 0.1}}
    common |= {"data.instruction": f"{HOSTILE}\n#SBATCH --nodes=9"}
    train(configure(common["model.path"], common | {"trainer.output_dir": tmp_path / "one"}))
    return common | {"parallel.ep": 2}, stored_tensors(tmp_path / "one/hf")


def test_submitted_jobs_requeue_when_warned_and_train_to_the_end(on_slurm, job, tmp_path):
    settings, expected = job
    settings |= {"reward.name": f"{REWARDS}:warned_by_slurm_once"}
    settings |= {"cluster": {"nodes": 2, "gpus_per_node": 0}, "slurm": {"time": "0:10:00", "partition": "main"}}
    torchrun = {"trainer.output_dir": tmp_path / HOSTILE}
    ray = {"launcher.name": "ray", "slurm.cpus_per_node": 1, "slurm.options.mem": "4G"}
    on_slurm(*([*SUBMIT, *as_overrides(settings | each)] for each in (torchrun, ray)))
    for folder, number in ((tmp_path / HOSTILE, 1), (tmp_path / "run", 2)):
        assert_same_weights(stored_tensors(folder / "hf"), expected, 1e-5)
        assert re.search(
            "Ranks: 2.*Got SIGUSR1.*Resuming after step 1", (folder / f"slurm/{number}.log").read_text(), re.S
        )
        assert [row["step"] for row in read_rows(folder / "metrics.jsonl")] == [1, 2]
        assert load_config(folder / "config.yaml").data.instruction == settings["data.instruction"]
    assert not list(tmp_path.rglob("pwned"))
    assert set((tmp_path / "flag").read_text().split()) == {"node0", "node1"}  # Under Ray, every node grades.


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_scancel_saves_a_job(on_slurm, job, tmp_path, launcher):
    settings, expected = job
    settings |= {"reward.name": f"{ROOT}/tests/support/faults.py:cancelled_by_slurm_once"}
    on_slurm([*SUBMIT, *as_overrides(settings | TWO_NODES | LAUNCHERS[launcher])], ending="CANCELLED")
    assert re.search("Ranks: 2.*Got SIGTERM.*resumes after step 1", (tmp_path / "run/slurm/1.log").read_text(), re.S)
    train(configure(settings["model.path"], settings | {"parallel.ep": 1}))
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_sigterm_to_the_batch_script_saves_and_does_not_requeue(on_slurm, job, tmp_path, launcher):
    settings, expected = job
    settings |= {"reward.name": f"{ROOT}/tests/support/faults.py:terminates_the_batch_script_once"}
    # A job that was requeued would complete.
    on_slurm([*SUBMIT, *as_overrides(settings | TWO_NODES | LAUNCHERS[launcher])], ending="FAILED")
    output = (tmp_path / "run/slurm/1.log").read_text()
    assert re.search("Ranks: 2.*Saving, then stopping.*resumes after step 1", output, re.S), output
    assert "Resuming" not in output
    train(configure(settings["model.path"], settings | {"parallel.ep": 1}))
    assert_same_weights(stored_tensors(tmp_path / "run/hf"), expected, 1e-5)


# In CI, the first test trains under both launchers on Slurm, test_requeue.py runs these scripts around a stand-in for
# srun, and test_torchrun.py runs torchrun.sh on two nodes.
@pytest.mark.slow
@pytest.mark.parametrize("reward", ["notes_its_node", "warned_by_slurm_once"])
def test_the_example_scripts_train_to_the_end(on_slurm, job, tmp_path, reward):
    settings, expected = job
    settings |= {"reward.name": f"{REWARDS}:{reward}"}
    sbatch = ["sbatch", "--gpus-per-node=0", f"--chdir={ROOT}", f"--output={tmp_path}/%j.log"]
    on_slurm(
        *(
            [*sbatch, ROOT / f"scripts/{name}.sbatch", BASE_CONFIG, *as_overrides(settings | changes)]
            for name in ("torchrun", "ray")
            for changes in [{"launcher.workers": 2, "trainer.output_dir": tmp_path / name}]
        )
    )
    for name in ("torchrun", "ray"):
        assert_same_weights(stored_tensors(tmp_path / name / "hf"), expected, 1e-5)
    if reward == "notes_its_node":
        assert len(set((tmp_path / "flag").read_text().split())) == 2  # Under torchrun, one node grades all.


@pytest.mark.slow
def test_the_doctor_checks_an_allocation_under_both_launchers(on_slurm, tmp_path):
    job = {"parallel.ep": 2, "cluster": {"nodes": 2, "gpus_per_node": 0}, "trainer.output_dir": tmp_path / "run"}
    ray = {"launcher.name": "ray", "slurm.cpus_per_node": 1, "slurm.options.mem": "4G"}
    on_slurm(*([*SUBMIT, "--doctor", *as_overrides(job | each)] for each in ({}, ray)))
    for number in (1, 2):
        output = (tmp_path / f"run/slurm/{number}.log").read_text()
        assert re.search("ok +ranks +2 x CPU.*ok +checkpoint.*Nothing failed", output, re.S), output
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["slurm"]


@pytest.mark.slow
def test_a_disaggregated_engine_spans_the_nodes_of_a_job_under_ray(on_slurm, tiny_model, settings, tmp_path):
    job = {"model.path": tiny_model("qwen3_moe_all_routed"), "router.replay": "rollout", "optimizer.lr": 0.01}
    job |= {"rollout": {"engine": "sglang", "placement": "disaggregated", "tp": 2, "ep": 2}, "parallel.ep": 2}
    job |= {"cluster": {"nodes": 2, "gpus_per_node": 0}, "launcher.name": "ray"}
    job |= {"slurm.cpus_per_node": 1, "slurm.options.mem": "4G"}
    on_slurm([*SUBMIT, *as_overrides(settings | job)])
    metrics = read_rows(tmp_path / "run/metrics.jsonl")
    assert [(row["mismatch/max"] < 1e-4, row["router/agreement_min"]) for row in metrics] == [(True, 1)] * 2
    assert f"'host': '{NODE_1_ADDRESS}'" in (tmp_path / "run/logs/engine-0-node-1.log").read_text()


def test_a_dry_run_prints_the_script_and_touches_nothing(tmp_path):
    overrides = [
        "data.train=math.parquet",
        "slurm={time: '12:00:00', account: lab, save_seconds: 900}",
        "slurm.options={qos: high, contiguous: true, mem_per_cpu: 4G}",
    ]
    result = cli("submit", "ling-lite-1.5-8gpu", *overrides, "--dry-run", cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert (result.returncode, result.stderr) == (0, "")
    directives = set(re.findall(r"^#SBATCH (.*)", result.stdout, re.MULTILINE))
    assert directives > {
        "--nodes=1",
        "--gpus-per-node=8",
        "--time=12:00:00",
        "--qos=high",
        "--account=lab",
        "--signal=B:USR1@900",
        "--requeue",
        "--contiguous",
        "--exclusive",
    }
    assert [each for each in directives if each.startswith("--mem")] == ["--mem-per-cpu=4G"]
    assert "--nproc-per-node=8" in result.stdout
    assert run(["bash", "-n", "-c", result.stdout]).returncode == 0
    assert not list(tmp_path.iterdir())
    assert "did not check the data, the tokenizer and the weights, since the hub did not supply" in result.stdout


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"parallel.ep": 8}, "parallel.ep=8 does not divide the model's 12 experts"),
        ({"data.train": "absent.jsonl"}, "absent.jsonl"),
        ({"rollout": {"engine": "sglang", "tp": 4}, "cluster": {"nodes": 3, "gpus_per_node": 1}}, "room for 0"),
        ({"cluster.host_gib": 8}, "GiB of host memory, and cluster.host_gib is 8"),
        ({"cluster": {"gpu": "GH200", "host_gib": 8}}, "GiB of host memory, and cluster.host_gib is 8"),
        ({"slurm.image": "/x.sqsh", "rollout": {"engine": "sglang", "server_args": {"port": 3}}}, "port cannot be"),
        (
            {"slurm.python": "/x/python", "rollout": {"engine": "sglang", "server_args": {"mem_fraction_static": 7}}},
            "mem_fraction_static should be above 0 and at most 1",
        ),
        ({"cluster.gpu": "L40S", "trainer.micro_batch_tokens": 10**8}, "does not fit cluster.gpu=L40S: a rank needs"),
        ({"weights": "cut short"}, "may be missing or cut short"),
    ],
)
def test_a_dry_run_refuses_what_submit_refuses(tiny_model, settings, tmp_path, monkeypatch, mistake, message):
    model = shutil.copytree(tiny_model("ling_lite"), tmp_path / "model")
    if "weights" in mistake:
        os.truncate(model / "model.safetensors", 100)
    (tmp_path / "sbatch").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    overrides = as_overrides(settings | {"model.path": model} | ({} if "weights" in mistake else mistake))
    real, dry = (command("submit", BASE_CONFIG, *overrides, *flags) for flags in ([], ["--dry-run"]))
    assert (dry.returncode, dry.stdout, dry.stderr) == (real.returncode, "", real.stderr)
    assert real.returncode == 2
    assert message in real.stderr


@pytest.mark.parametrize(
    ("changes", "unchecked"),
    [
        ({"slurm.image": "/x.sqsh"}, ["whether SGLang takes the servers' arguments"]),
        ({"cluster.gpu": "GH200"}, ["the GPUs' memory", "whether SGLang takes the servers' arguments"]),
    ],
)
def test_what_cannot_be_checked_is_named_and_submitted(
    tiny_model, settings, tmp_path, monkeypatch, caplog, changes, unchecked
):
    (tmp_path / "sbatch").write_text("#!/bin/sh\necho 7\n")
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    overrides = as_overrides(settings | {"model.path": tiny_model("ling_lite"), "rollout.engine": "sglang"} | changes)
    real, dry = (command("submit", BASE_CONFIG, *overrides, *flags) for flags in ([], ["--dry-run"]))
    assert (real.returncode, dry.returncode) == (0, 0)
    assert "Submitted job 7" in real.stdout
    for what in unchecked:
        assert re.search(f"^# This dry run did not check .*{what}", dry.stdout, re.MULTILINE)
        assert re.search(f"without a check of .*{what}", real.stderr + caplog.text)


def test_a_run_too_large_for_the_assumed_gpu_draws_a_warning(tiny_model, settings, caplog):
    config = configure(tiny_model("ling_lite"), settings | {"trainer.micro_batch_tokens": 10**8})
    assert check_job(config, fetch_weights=False) == []
    assert "cluster.gpu is not set, and the run would not fit on H100: a rank needs" in caplog.text


@pytest.mark.parametrize(
    ("gpu", "starts_on", "refusal"),
    [
        (None, "B200", None),
        (None, "neither", "(?s)not start on H100: no such kernel.*B200.*set cluster.gpu"),
        ("H100", "B200", "not start on H100: no such kernel$"),
    ],
)
def test_servers_need_start_on_only_one_kind_of_gpu_unless_one_is_named(
    tiny_model, settings, monkeypatch, caplog, gpu, starts_on, refusal
):
    def resolve(specs, gpu):
        return [Resolution(None if gpu.name == starts_on else "no such kernel", {})]

    monkeypatch.setattr(server_args, "resolve", resolve)
    config = configure(tiny_model("ling_lite"), settings | {"rollout.engine": "sglang", "cluster.gpu": gpu})
    if refusal:
        with pytest.raises(ConfigError, match=refusal):
            check_job(config, fetch_weights=False)
    else:
        assert check_job(config, fetch_weights=False) == []
        assert "cluster.gpu is not set. The servers would start on B200" in caplog.text


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"parallel.ep": 8}, "parallel.ep=8 does not divide the model's 12 experts"),
        # In CI, test_server_args.py has SGLang's own refusals, and the test above has submit pass one on.
        pytest.param(
            {"rollout": {"engine": "sglang", "server_args": {"cuda_graph_max_bs_decode": 8, "nonsense": 1}}},
            "nonsense",
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.long
def test_a_mistake_is_found_before_sbatch_is_called(tiny_model, settings, tmp_path, mistake, message):
    (tmp_path / "sbatch").write_text(f"#!/bin/sh\ntouch {tmp_path}/called\n")
    (tmp_path / "sbatch").chmod(0o755)
    overrides = as_overrides(settings | {"model.path": tiny_model("ling_lite"), "cluster.gpu": "H100"} | mistake)
    result = forked_cli("submit", BASE_CONFIG, *overrides, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert (result.returncode, (tmp_path / "called").exists()) == (2, False)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("image", "words"),
    [
        ("nvcr.io#nvidia/pytorch", "'--container-image=nvcr.io#nvidia/pytorch' --container-mounts=/cache:/cache,"),
        ("/images/a b.sif", "apptainer exec --nv --bind=/cache:/cache,"),
    ],
)
def test_a_container_gets_what_the_job_reads_and_writes(tmp_path, image, words):
    settings = {"slurm.image": image, "data.train": "/data/rows.jsonl", "trainer.output_dir": "/results/a"}
    script = job_script(configure("org/model", settings), tmp_path.parents[-1] / "cache")
    [srun] = re.findall("^srun .*", script, re.MULTILINE)
    assert words in srun
    assert "/data:/data" in srun
    assert "/results/a:/results/a" in srun
    assert " python3 -m torch.distributed.run" in srun


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({}, 32),
        ({"rollout.engines": 2}, 24),  # torchrun sets aside an engine's GPUs on every node.
        ({"rollout.engines": 2, "launcher.name": "ray"}, 28),
        ({"rollout.engines": 2, "launcher": {"name": "ray", "workers": 16}}, 16),
        ({"rollout.tp": 16}, 16),  # The engine has four GPUs of each node.
        ({"rollout.tp": 8}, 24),
        ({"rollout.tp": 16, "launcher.name": "ray"}, 16),
        ({"rollout.tp": 32}, "leaves 0 for the trainer"),
        ({"rollout.engines": 16}, "leaves 0 for the trainer"),
        ({"launcher.workers": 6}, "cannot spread launcher.workers=6 evenly"),
    ],
)
def test_the_trainer_gets_the_gpus_that_engines_leave(settings, ranks):
    apart = {"rollout.engine": "sglang", "rollout.placement": "disaggregated", "rollout.tp": 2} if settings else {}
    config = configure("m", {"cluster.nodes": 4} | apart | settings)
    if isinstance(ranks, int):
        assert trainer_ranks(config) == ranks
    else:
        with pytest.raises(ConfigError, match=ranks):
            trainer_ranks(config)


@pytest.mark.parametrize(
    ("time", "seconds"), [("4", 120), ("4:30", 135), ("0:10:00", 300), ("0-1", 600), ("INFINITE", 600)]
)
def test_a_short_job_keeps_half_its_time_for_training(time, seconds):
    assert f"#SBATCH --signal=B:USR1@{seconds}\n" in job_script(configure("m", {"slurm.time": time}), ROOT)


def test_ray_is_sized_to_the_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "5120")
    assert {"--num-cpus=1", f"--object-store-memory={1 << 30}", f"--memory={4 << 30}"} < set(allocation_arguments())
