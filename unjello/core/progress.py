"""Progress reports and cancellation of long jobs."""

from collections.abc import Callable

ProgressCallback = Callable[[str, float], None]  # the stage's name, and the fraction that is done. It may raise


class CancelledError(Exception):
    """Raised by a `ProgressCallback` to stop the job."""


def ignore_progress(stage: str, fraction: float) -> None:
    pass
