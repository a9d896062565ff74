"""Runs simulated_gpu/ and gpu/ in a process of their own, since a backend cannot be removed."""

import subprocess
from pathlib import Path

from forking import forked_python


def test_on_a_simulated_gpu():
    tests = Path(__file__).parent
    command = [*forked_python(), "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += [tests / "simulated_gpu" / "cases.py", tests / "gpu", "--device=sim"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
