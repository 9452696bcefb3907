"""Earlier releases, as fixtures and as programs."""

import os
import subprocess

import pytest

from tests.support.jobs import ROOT

# What the commits f9f1615 and 0570638 stored.
RELEASE_1, RELEASE_2 = (ROOT / "tests" / "fixtures" / name for name in ("release-1", "release-2"))


def check_out(folder, commit):
    """The options with which `subprocess` starts a Python that imports that release."""
    archive = subprocess.run(["git", "archive", commit, "splitfl"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {commit} in this clone's history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder)}}
