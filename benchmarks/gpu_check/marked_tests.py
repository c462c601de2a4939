"""The check that runs the tests marked `gpu`."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from .context import ROOT, Context, expect


def gpu_tests(context: Context, tests: Path = ROOT / "tests") -> None:
    # Other test files import libraries that a GPU machine need not have, and would fail to load.
    files = [str(path) for path in sorted(tests.rglob("test_*.py")) if "mark.gpu" in path.read_text()]
    expect(bool(files), f"{tests} holds no test that is marked gpu")
    results = context.folder / "results.xml"
    command = [sys.executable, "-m", "pytest", "-m", "gpu and not slow", "--continue-on-collection-errors"]
    command += ["-v", "--tb=short", "-p", "no:cacheprovider"]
    command += [f"--junitxml={results}", f"--basetemp={context.folder / 'tests'}"]
    code = subprocess.run([*command, *files], cwd=tests.parent).returncode
    expect(results.exists(), f"pytest ended with exit code {code} before it wrote its results")

    passed = 0
    failed: dict[str, str] = {}
    skipped: dict[str, list[str]] = {}
    for case in ElementTree.parse(results).iter("testcase"):
        name = case.attrib["name"]
        if problems := case.findall("failure") + case.findall("error"):
            failed[name] = problems[0].get("message", "")[:500]
        elif (skip := case.find("skipped")) is not None:
            skipped.setdefault(skip.get("message", ""), []).append(name)
        else:
            passed += 1
    context.record(passed=passed, failed=failed, skipped=sum(map(len, skipped.values())))
    for reason, names in skipped.items():
        context.leave_out(f"{names[0]} and {len(names) - 1} more" if names[1:] else names[0], reason)
    expect(not failed, f"{len(failed)} failed: {', '.join(failed)}")
    expect(code == 0, f"pytest ended with exit code {code}")
    expect(passed > 0, "every test was skipped")
