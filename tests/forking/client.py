"""Stands for a forked process: lends it its streams, passes signals on, and ends as it ends.

python client.py ADDRESS ARGUMENTS...
"""

import json
import os
import signal
import socket
import sys

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main(address, *arguments):
    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    request = json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode()
    signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)  # They must come after the request.
    socket.send_fds(server, [len(request).to_bytes(4)], [0, 1, 2])
    server.sendall(request)
    for number in PASSED_ON:
        signal.signal(number, lambda number, frame: server.send(bytes([number])))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    status = int(server.makefile().readline())
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
