"""How far the current phase of a step has come. Any part of a run may say so, and the display shows the latest."""

import logging

PROGRESS_LOG = logging.getLogger(__name__)
PROGRESS_LOG.propagate = False  # It gets many messages a second, which no other log wants.


def report_progress(done: int, total: int, what: str) -> None:
    PROGRESS_LOG.info("%d of %d %s", done, total, what)
