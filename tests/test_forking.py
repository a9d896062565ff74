"""The forks that other tests run in must pass for new interpreters, above all when they fail."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from forking import forked_python

PROGRAM = """
import atexit, os, sys
atexit.register(print, "at exit")
print(__name__, sys.argv[1:], sys.path, os.getcwd(), os.environ["WORD"], input())
print("said", file=sys.stderr, flush=True)
"""
ENDINGS = ["", "sys.exit(3)", "1 / 0", "os.kill(os.getpid(), 15)"]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("form", ["script", "module", "code"])
def test_a_fork_runs_and_ends_as_python_does(tmp_path, form, ending):
    (tmp_path / "program.py").write_text(code := PROGRAM + ending)
    words = {"script": ["program.py"], "module": ["-m", "program"], "code": ["-c", code]}[form]

    def outcome(python):
        options = {"cwd": tmp_path, "env": os.environ | {"WORD": "é"}, "input": b"typed\n"}
        done = subprocess.run([*python, *words, "-x"], capture_output=True, **options)
        return done.returncode, done.stdout, done.stderr.splitlines()[-1]

    assert outcome(forked_python()) == outcome([sys.executable])


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks.")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_reaches_the_fork(name):
    code = "import os, time\nprint(os.getpid(), flush=True)\nwhile True: time.sleep(0.01)"
    with subprocess.Popen([*forked_python(), "-c", code], stdout=subprocess.PIPE) as client:
        fork = psutil.Process(int(client.stdout.readline()))
        client.send_signal(signal.Signals[name])
        assert client.wait(60) == -signal.Signals[name]
        fork.wait(60)
