"""Helpers that tests share."""

import os

import pytest


def require(condition, reason):
    """Skip on a user's machine, and fail in CI, where everything must be installed."""
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
