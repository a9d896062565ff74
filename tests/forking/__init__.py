"""Starts Python processes as forks of one that has imported torch, which takes seconds.

    subprocess.run([*forked_python(), "script.py"])

Only torch is imported, and none of it has run. Use `sys.executable` where the start of the
interpreter matters: its flags, what it imports, its parent process, the frames above the script,
or a variable that Python or torch reads as it starts.
"""

import atexit
import functools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
# It is read before any test can change it. A pool of threads would not survive a fork.
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}


@functools.cache
def forked_python():
    """The words that stand for `python` before a script, `-m module` or `-c code`."""
    if sys.platform != "linux":  # Elsewhere a fork is missing, or unsafe after importing torch.
        return (sys.executable,)
    # The server removes it. A loader's worker may run this process's exit handlers as it ends.
    folder = tempfile.mkdtemp(prefix="forks-")  # Only this user can enter it.
    address = os.path.join(folder, "socket")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, HERE / "server.py", str(listener.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env=ENVIRONMENT,
            start_new_session=True,
        )
    atexit.register(server.communicate)
    return (sys.executable, "-I", "-S", str(HERE / "client.py"), address)
