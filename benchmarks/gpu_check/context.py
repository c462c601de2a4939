"""What a check is given, and how it reports."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).absolute().parents[2]
FINDINGS_FILE = "findings.json"


class CheckFailed(Exception):
    pass


def expect(holds: bool, failure: str) -> None:
    if not holds:
        raise CheckFailed(failure)


def write_json(path: Path, content: object) -> None:
    """Replace the file whole, so that a process killed meanwhile leaves the earlier content."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(json.dumps(content, indent=2) + "\n")
    draft.replace(path)


@dataclass
class Context:
    """Findings go to a file at once, so that a check which hangs or crashes later still shows them."""

    folder: Path
    """The check's own scratch folder."""
    overrides: list[str] = field(default_factory=list)
    """The user's `key=value` settings for the training runs."""
    figures: dict[str, Any] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """The parts of the check that did not run, each with its reason."""
    error: str | None = None

    def record(self, **figures: Any) -> None:
        self.figures |= figures
        self._save()

    def leave_out(self, part: str, reason: str) -> None:
        self.left_out[part] = reason
        self._save()

    def fail(self, error: str) -> None:
        self.error = error
        self._save()

    def _save(self) -> None:
        findings = {"error": self.error, "figures": self.figures, "left_out": self.left_out}
        write_json(self.folder / FINDINGS_FILE, findings)
