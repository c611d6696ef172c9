"""The per-user directories. Training does not import this, because a GPU server may lack platformdirs."""

from pathlib import Path

import platformdirs


def get_data_path(name: str) -> Path:
    """Return a path for data that the user would miss: stored rigs, profiles and the log."""
    return platformdirs.user_data_path("unjello") / name


def get_cache_path(name: str) -> Path:
    """Return a path for data that is slow to compute and safe to lose."""
    return platformdirs.user_cache_path("unjello") / name
