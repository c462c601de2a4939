"""Runs the doctor: first the installation checks, then the self-test."""

import os

from megatron_rl.config import Config
from megatron_rl.tools.doctor.checkup import Checkup
from megatron_rl.tools.doctor.installation import check_installation
from megatron_rl.utils.errors import TrainingError


def run_checks(config: Config, with_self_test: bool = True) -> None:
    """Raises TrainingError if a check fails. Under torchrun every rank calls this, and only rank 0 prints."""
    checkup = Checkup()
    is_driver = "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0"
    if is_driver:
        checkup.say("Installation")
        check_installation(config, checkup)
        _raise_if_failed(checkup, ". The self-test did not run" if with_self_test else "")
    if with_self_test:
        if is_driver:
            checkup.say("Self-test, with a tiny random MoE")
        from megatron_rl.tools.doctor.self_test import self_test

        self_test(config, checkup)
        _raise_if_failed(checkup)
    if is_driver:
        checkup.say("Nothing failed.")


def _raise_if_failed(checkup: Checkup, suffix: str = "") -> None:
    if checkup.failed:
        raise TrainingError(f"these checks failed: {', '.join(dict.fromkeys(checkup.failed))}{suffix}")
