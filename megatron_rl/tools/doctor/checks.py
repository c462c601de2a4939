"""The doctor's two parts, in turn."""

import os

from megatron_rl.config import Config
from megatron_rl.tools.doctor.checkup import Checkup
from megatron_rl.tools.doctor.installation import check_installation
from megatron_rl.utils.errors import TrainingError


def run_checks(config: Config, with_self_test: bool = True) -> None:
    """Under torchrun, every rank calls it, and rank 0 speaks."""
    checkup = Checkup()
    leads = "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0"
    if leads:
        checkup.say("Installation")
        check_installation(config, checkup)
        _require_health(checkup, ". The self-test did not run" * with_self_test)
    if with_self_test:
        if leads:
            checkup.say("Self-test, with a tiny random MoE")
        from megatron_rl.tools.doctor.self_test import self_test

        self_test(config, checkup)
        _require_health(checkup)
    if leads:
        checkup.say("Nothing failed.")


def _require_health(checkup: Checkup, more: str = "") -> None:
    if checkup.failed:
        raise TrainingError(f"these checks failed: {', '.join(dict.fromkeys(checkup.failed))}{more}")
