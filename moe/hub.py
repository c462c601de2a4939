"""Downloads from the Hugging Face hub."""

from pathlib import Path

from moe.errors import InputError, ModelError


def download(
    hub_id: str,
    patterns: list[str],
    revision: str | None = None,
    kind: str = "model",
    refusal: type[InputError] = ModelError,
) -> Path:
    """Download the matching files, and return their folder. Raises `refusal` if the hub does not supply them."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()  # They would draw over the trainer's own display.
    try:
        return Path(snapshot_download(hub_id, repo_type=kind, allow_patterns=patterns, revision=revision))
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        local = "folder" if kind == "model" else "path"
        raise refusal(f"{hub_id} is not a local {local}, and the hub did not supply it: {reason}") from None
