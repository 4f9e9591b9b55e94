import shutil

import pytest


@pytest.fixture
def run(finished):
    """A copy of a finished run's folder, for a test to change."""
    return shutil.copytree(finished.path, "run")
