"""Imports torch, and forks for each client. It and its forks end when its input is closed.

python server.py DESCRIPTOR_OF_A_LISTENING_SOCKET
"""

import gc
import io
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types
from contextlib import suppress

import torch


def next_client(listener):
    """Returns only in a fork, which has that one client to serve."""
    monitors = []
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if not (monitor := os.fork()):
            listener.close()
            return client
        client.close()
        monitors.append(monitor)
    for monitor in monitors:
        os.waitpid(monitor, 0)
    os.remove(address := listener.getsockname())
    os.rmdir(os.path.dirname(address))
    os._exit(0)


def fork_under_monitor(client):
    """Returns only in a fork. This process stays, to pass on its signals and its exit status."""
    if not (child := os.fork()):
        client.close()
        return

    def pass_signals():
        with suppress(OSError):
            while sys.stdin not in select.select([client, sys.stdin], [], [])[0]:
                if not (numbers := client.recv(1)):  # The client was killed.
                    break
                os.kill(child, numbers[0])
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)

    threading.Thread(target=pass_signals, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with suppress(OSError):
        client.sendall(b"%d\n" % status)
    os._exit(0)


def take_place_of_client(descriptors, folder, environment):
    os.setsid()  # A kernel signals its whole group.
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        os.dup2(descriptors[number], number)
        os.close(descriptors[number])
        # The old stream remembers whether its file could seek.
        old = getattr(sys, name)
        buffering = 0 if old.write_through and name != "stdin" else -1
        file = open(number, f"{old.mode}b", buffering, closefd=False)
        new = io.TextIOWrapper(file, old.encoding, old.errors, "\n")
        new.reconfigure(line_buffering=name == "stderr", write_through=old.write_through)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.default_generator.seed()


def run(arguments):
    match arguments:
        case ["-m", module, *rest]:
            sys.argv[1:] = rest
            sys.path[0] = os.getcwd()
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv[:] = ["-c", *rest]
            sys.path[0] = ""
            module = sys.modules["__main__"] = types.ModuleType("__main__")
            exec(code, vars(module))
        case [script, *_]:
            sys.argv[:] = arguments
            sys.path[0] = os.path.dirname(os.path.realpath(script))
            runpy.run_path(os.path.abspath(script), run_name="__main__")


def main(descriptor):
    gc.freeze()  # Or each fork's first collection would copy all of torch's pages.
    client = next_client(socket.socket(fileno=int(descriptor)))
    size, descriptors, *_ = socket.recv_fds(client, 4, 3)
    request = client.recv(int.from_bytes(size), socket.MSG_WAITALL)
    arguments, folder, environment = json.loads(request)
    fork_under_monitor(client)
    take_place_of_client(descriptors, folder, environment)
    run(arguments)


if __name__ == "__main__":
    main(sys.argv[1])
