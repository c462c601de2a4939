"""Takes one run, or one stage, from its config to its end: checks its inputs, builds its loop, and runs that."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from megatron_rl.checkpoints.state import DamagedError
from megatron_rl.config import Config
from megatron_rl.experience.grading import check_rows
from megatron_rl.experience.rollout_functions import open_rollout_function
from megatron_rl.policy.policy import Policy
from megatron_rl.tracking.records import Listener
from megatron_rl.tracking.reporter import check_trackers
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.trainer.build import LoopBuilder, Session
from megatron_rl.trainer.inputs import Inputs, open_inputs
from megatron_rl.trainer.loop import Loop
from megatron_rl.trainer.resume import is_finished
from megatron_rl.trainer.teachers import check_served_teachers
from megatron_rl.utils.errors import ConfigError
from megatron_rl.workers.group import WorkerGroup
from megatron_rl.workers.servers import place_servers
from megatron_rl.workers.start import start_graders

_log = logging.getLogger(__name__)


def train_run(
    config: Config, session: Session, listener: Listener, inherit: Callable[[Policy], None] = lambda _: None
) -> None:
    """`listener` gets each step's metrics. `inherit` is called if the run has no checkpoint of its own."""
    folder = RunFolder(config)
    if is_finished(folder, config):
        length_key = "sft.epochs" if config.sft.epochs else "trainer.steps"
        _log.info("This run has already finished. Its model is in %s", folder.final_model)
        _log.info("To go on, raise %s. To run it again, add trainer.output_dir=ANOTHER_FOLDER", length_key)
        return
    inputs = checked_inputs(config, session.workers)
    config = inputs.run_spec.config  # With sft.epochs, the steps are known only now.
    folder = RunFolder(config)
    session.display.begin(config.trainer.steps)
    with ExitStack() as cleanup:
        graders = cleanup.enter_context(start_graders(config, inputs.task.graders if inputs.task else ()))
        if inputs.task:
            check_rows(inputs.task, graders)
        rollout_function = cleanup.enter_context(open_rollout_function(inputs.task, graders))
        session.display.show_phase("weights")
        # This downloads and checks the tensors while the other ranks get heartbeats.
        fingerprints = inputs.fingerprints(session.workers.find_damage)
        cleanup.enter_context(folder)
        if is_finished(folder, config):  # Another run may have had the folder in the meantime.
            return
        builder = LoopBuilder(inputs, session, folder, graders, rollout_function, fingerprints, listener, inherit)
        loop = _build_from_undamaged_checkpoint(builder, cleanup)
        with loop.reporter.running(), session.signals:
            loop.run()


def checked_inputs(config: Config, workers: WorkerGroup) -> Inputs:
    """Open the run's model and data, and raise for any setting that cannot work. The run folder is not touched."""
    check_trackers(config)
    inputs = open_inputs(config, workers.hardware()[0], workers.ranks)
    place_servers(config.rollout, workers.host_infos(), workers.ranks)
    highest = max(config.trainer.profile_ranks, default=0)
    if highest >= workers.ranks:
        raise ConfigError(f"trainer.profile_ranks has {highest}, but the last rank is {workers.ranks - 1}")
    workers.check_with_megatron(inputs.run_spec)
    check_served_teachers(config, inputs.original)
    return inputs


def _build_from_undamaged_checkpoint(builder: LoopBuilder, cleanup: ExitStack) -> Loop:
    """Build the loop from the newest checkpoint, or from an older one if that turns out to be damaged.

    The newest is verified as it loads, so it is read once. Only damage costs a second start of the actors and servers.
    """
    first_start = cleanup.enter_context(ExitStack())
    try:
        return builder.build(first_start, verify_first=False)
    except DamagedError as error:
        _log.info("Loading the checkpoint showed that %s. Looking for the newest whole one.", error)
    first_start.close()
    builder.session.workers.stop_servers()
    builder.session.workers.stop_actors()
    return builder.build(cleanup, verify_first=True)
