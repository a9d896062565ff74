"""Registers the devices "sim:0" and "sim:1" of device.cpp. That lasts for the whole process."""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import tempfile
import types
from pathlib import Path

import torch

SOURCE, TORCH = Path(__file__).with_name("device.cpp"), Path(torch.__file__).parent
NO_LIMIT = 2**62


def build():
    """Compiles once for each source and installation of torch."""
    key = hashlib.sha256(SOURCE.read_bytes() + f"{TORCH}{torch.__version__}".encode()).hexdigest()
    built = Path(tempfile.gettempdir()) / f"tracelab-simulated-gpu-{key[:16]}.so"
    if not built.exists():
        partial = built.with_suffix(".partial")
        command = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", SOURCE, "-o", partial]
        command += [f"-I{TORCH}/include", f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib"]
        subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
        partial.replace(built)
    return built


device = ctypes.CDLL(str(build()))
for counter in (device.get_bytes_in_use, device.take_peak_bytes, device.take_reads_to_host):
    counter.restype = ctypes.c_int64
device.set_byte_limit.argtypes = device.set_failed.argtypes = [ctypes.c_int64]
device.take_kernels.restype = ctypes.c_char_p
PARENT = os.getpid()
os.register_at_fork(after_in_child=lambda: device.set_failed(True))

# Random ops run on the CPU, so these states change only where a test sets them.
random_states = {index: torch.zeros(1, dtype=torch.uint8) for index in (0, 1)}


def _random_state(place):
    if os.getpid() != PARENT:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    return random_states[place if isinstance(place, int) else torch.device(place).index or 0]


class Stream:
    """All streams but the default one are the one side stream of device.cpp."""

    def wait_stream(self, other):
        other.synchronize()

    def synchronize(self):
        if self is not DEFAULT_STREAM:
            device.wait_for_side_stream()


DEFAULT_STREAM = Stream()
streams, captures = [DEFAULT_STREAM], []


@contextlib.contextmanager
def stream(side):
    streams.append(side)
    device.enter_side_stream()
    try:
        yield
    finally:
        device.leave_side_stream()
        streams.pop()


class Graph:
    """Its ops have already run, during the capture."""

    def replay(self):
        pass


@contextlib.contextmanager
def graph(_):
    """As in a real capture, a read to the host raises."""
    captures.append(None)
    device.set_capturing(True)
    try:
        yield
    finally:
        device.set_capturing(False)
        captures.pop()


module = types.ModuleType("torch.sim")
module.is_available = module.is_initialized = lambda: True
module.device_count, module.current_device = lambda: 2, lambda: 0
module._is_in_bad_fork = lambda: os.getpid() != PARENT
module.manual_seed_all = lambda seed: None
module.get_rng_state = lambda device="sim": _random_state(device).clone()
module.set_rng_state = lambda state, device="sim": _random_state(device).copy_(state)
module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
module.device = lambda device: contextlib.nullcontext()
module.Stream, module.stream, module.CUDAGraph, module.graph = Stream, stream, Graph, graph
module._initialized = True
module.current_stream = lambda device=None: streams[-1]
module.synchronize = lambda place=None: device.wait_for_side_stream()
module.is_current_stream_capturing = lambda: bool(captures)
torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", module)
