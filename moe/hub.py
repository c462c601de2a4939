"""Downloads from the Hugging Face hub."""

from collections.abc import Callable
from pathlib import Path


def download(
    hub_id: str, patterns: list[str], revision: str | None, refusal: Callable[[str], Exception], kind: str = "model"
) -> Path:
    """Download the matching files, and return their folder. `refusal` makes the error from the hub's reason."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()  # They would draw over the trainer's own display.
    try:
        return Path(snapshot_download(hub_id, repo_type=kind, allow_patterns=patterns, revision=revision))
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
        raise refusal(next(iter(str(error).strip().splitlines()), type(error).__name__)) from None
