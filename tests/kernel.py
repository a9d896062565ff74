"""A real IPython kernel, with no browser."""

import json
import os
from contextlib import contextmanager
from unittest import mock

from forking import forked_python
from ipykernel.kernelspec import get_kernel_dict
from jupyter_client.manager import start_new_kernel


class Kernel:
    def __init__(self, client):
        self.client = client

    def run(self, code, cell_id=None, answers=(), raises=None):
        """The messages that a cell causes, as (type, content). `raises` names its exception."""
        content = {"code": code, "silent": False, "store_history": True, "allow_stdin": True}
        content["stop_on_error"] = False  # Or the kernel may drop a cell that follows an error.
        request = self.client.session.msg("execute_request", content, metadata={"cellId": cell_id})
        self.client.shell_channel.send(request)
        for answer in answers:
            self.client.get_stdin_msg(timeout=60)
            self.client.input(answer)
        # A kernel that was slow to start has been asked several times whether it is ready.
        while (reply := self.client.get_shell_msg(timeout=120))["msg_type"] != "execute_reply":
            pass
        messages = []
        while not messages or messages[-1][1].get("execution_state") != "idle":
            message = self.client.get_iopub_msg(timeout=60)
            if message["parent_header"].get("msg_id") == request["header"]["msg_id"]:
                messages.append((message["msg_type"], message["content"]))
        outcome = reply["content"]
        assert outcome.get("ename") == raises, "\n".join(outcome.get("traceback", [code]))
        return messages

    def text(self, code, **options):
        messages = self.run(code, **options)
        return "".join(c.get("text") or "\n".join(c.get("traceback", [])) for _, c in messages)

    def value(self, expression):
        return json.loads(self.text(f"print(json.dumps({expression}))"))


def forked_kernels(folder):
    """The variables with which Jupyter forks its `python3` kernels. Their files go in `folder`."""
    command = [*forked_python(), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec := folder / "jupyter" / "kernels" / "python3").mkdir(parents=True, exist_ok=True)
    (spec / "kernel.json").write_text(json.dumps(get_kernel_dict() | {"argv": command}))
    return {"JUPYTER_PATH": str(folder / "jupyter"), "IPYTHONDIR": str(folder / "ipython")}


@contextmanager
def running_kernel(folder):
    """A kernel that works in `folder`, and keeps its history there."""
    with mock.patch.dict(os.environ, forked_kernels(folder)):
        manager, client = start_new_kernel(cwd=folder)
    try:
        yield Kernel(client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
