"""An earlier commit of this repository, installed beside the working copy."""

import fcntl
import os
import subprocess
import sys
import tempfile

from tests.support import PROJECT

RELEASE_0_1 = "8b6601fcbf224da752a3f6afeb166d4298480483"
_HOME = PROJECT / ".venv-commits"


def in_history(commit):
    return subprocess.run(["git", "-C", PROJECT, "cat-file", "-e", commit]).returncode == 0


def environment_of(commit):
    """The variables under which this Python imports that commit's tokenreel."""
    git = "git", "-C", PROJECT
    target = _HOME / subprocess.check_output([*git, "rev-parse", commit], text=True).strip()
    _HOME.mkdir(exist_ok=True)
    with (_HOME / "lock").open("w") as lock, tempfile.TemporaryDirectory(dir=_HOME) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            source, draft = f"{scratch}/source", f"{scratch}/draft"
            subprocess.run([*git, "clone", "-q", "--no-checkout", ".", source], check=True)
            subprocess.run(["git", "-C", source, "checkout", "-q", target.name], check=True)
            install = "pip", "install", "-q", "--no-deps", "--target", draft, source
            subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
            os.rename(draft, target)
    return os.environ | {"PYTHONPATH": str(target)}
