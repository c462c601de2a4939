"""Installing: the wheel outside the checkout, and the setup script's choice of installer."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.support.harness import ROOT, read_rows, run

pytestmark = pytest.mark.long
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def test_the_wheel_holds_every_file_and_runs_the_quickstart_config(tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs"))
    built = run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "--no-index", "-w", tmp_path, source])
    assert built.returncode == 0, built.stderr
    [wheel] = tmp_path.glob("*.whl")
    files = [path for name in ("megatron_rl", "moe", "rollout", "configs") for path in (source / name).rglob("*.*")]
    expected = {str(path.relative_to(source)).replace("configs/", "megatron_rl/configs/") for path in files}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected

    # It borrows the libraries, but not the editable install, which takes a .pth file there to find.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    subprocess.run(
        [*PIP, "--python", venv / "bin/python", "install", "-q", "--no-deps", "--no-index", wheel], check=True
    )
    (next(venv.glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)
    tiny = ["model.path=builtin:tiny-moe", "model.upcycle=null", "evaluation.max_prompts=4", "trainer.steps=1"]
    for arguments in (["train", "quickstart", *tiny], ["report", "runs/quickstart"], ["schema"]):
        result = run([venv / "bin/megatron-rl", *arguments], cwd=tmp_path, env={"PYTHONPATH": ""})
        assert result.returncode == 0, result.stderr
    assert read_rows(tmp_path / "runs/quickstart/metrics.jsonl")[-1]["train/tokens"] == 384


@pytest.mark.parametrize(
    ("uv_codes", "installers"),
    [
        ({}, ["python"]),
        ({".venv/bin/uv": 0}, ["uv"]),
        ({".uv/bin/uv": 0}, ["uv"]),  # The copy that the scripts fetch, which is not on the user's PATH.
        ({".venv/bin/uv": 2}, ["uv", "python"]),
    ],
)
def test_setup_installs_with_pip_where_uv_is_absent_or_fails(tmp_path, uv_codes, installers):
    for name in ("scripts/setup.sh", "pyproject.toml", "constraints.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (programs := tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("bash", "cat", "cksum", "dirname"):
        (programs / name).symlink_to(shutil.which(name))
    for path, code in {".venv/bin/python": 0, **uv_codes}.items():
        (program := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        program.write_text(f'#!/bin/sh\necho {program.name} "$@" >>calls\nexit {code}\n')
        program.chmod(0o755)
    for _ in range(2):  # The second finds it done.
        assert run([tmp_path / "scripts/setup.sh", "ray"], env={"PATH": str(programs)}).returncode == 0
    calls = (tmp_path / "calls").read_text().splitlines()
    assert [call.split()[0] for call in calls if call.endswith("constraints.txt --editable .[ray]")] == installers
