"""Other people's programs, which some tests run."""

import os
import shutil

import pytest


def find_program(name):
    """Without it the test skips, or fails if REQUIRE_PROGRAMS is set, as it is by `.ci/run`."""
    if path := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"):
        return path
    give_up = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
    give_up(f"{name} is not on PATH. `.ci/run` shows how to install it")
