"""The table of every change that tracelab makes to torch and Python, each with its reason.

A place in torch is patched once, however many want to hear of it, and only while somebody does.
The recorder, a watch, a rerun and the drivers of scripts all subscribe here:

    patches.hold(holder, *hub.MODULE_CALL.to(handler, Level.WATCH))

A handler is called as `handler(proceed, *args, **kwargs)`, on any thread. It calls `proceed` with
those arguments to go on to the inner levels and then to torch. `proceed` also reaches whoever has
subscribed meanwhile, so a handler can start a recording that sees the very call that it handles.
"""

from __future__ import annotations

import builtins
import io
import os
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from tracelab.capture.patching.patches import (
    Handler,
    Hook,
    Level,
    PatchPoint,
    Setting,
    Subscription,
    Wrap,
    WrapBody,
)
from tracelab.compat import collectives, compiler, engine, ipython
from tracelab.compat import torch_internals as internals


class Signal:
    """One thing that torch does, and the places at which it can be heard.

    `find` gives the owners and names of attributes that may come to exist after this import.
    """

    def __init__(
        self,
        reason: str,
        *points: PatchPoint,
        find: Callable[[], Iterable[tuple[Any, str]]] = tuple,
    ) -> None:
        self.reason, self._fixed, self._find = reason, points, find
        self._found: dict[tuple[Any, str], PatchPoint] = {}

    def points(self) -> list[PatchPoint]:
        known = self._found
        found = (known.get(key) or known.setdefault(key, Wrap(*key)) for key in self._find())
        return [*self._fixed, *found]

    def to(self, handler: Handler, level: Level = Level.RECORDER) -> list[Subscription]:
        """The patches that send this signal to `handler` while they are held."""
        return [Subscription(point, handler, level) for point in self.points()]


def caller() -> FrameType:
    """The frame that made the call which a handler is handling."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("tracelab."):
        frame = frame.f_back
    return frame


def family(base: type) -> list[type]:
    """A class and all its subclasses."""
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return kinds


def _if_imported(module: str, *names: str) -> Callable[[], list[tuple[Any, str]]]:
    return lambda: [(sys.modules[module], name) for name in names if module in sys.modules]


def _methods(class_name: str, *names: str) -> Callable[[], list[tuple[Any, str]]]:
    """A build of torch without distributed training lacks these classes."""
    kind = getattr(torch.distributed, class_name, object)
    return lambda: [(kind, name) for name in names if name in vars(kind)]


# The forward pass.
MODULE_CALL = Signal(
    "Global module hooks get no keyword arguments, and run before the user's own.",
    Wrap(nn.Module, "__call__"),
)
FROM_NUMPY = Signal("It does not reach a function mode.", Wrap(torch, "from_numpy"))
NEW_LEAF = Signal(
    "`Variable(x)` and `Parameter(x)` drop the graph of x, and reach no function mode.",
    Wrap(type(torch.autograd.Variable), "__call__"),
    Wrap(nn.Parameter, "__new__", "staticmethod"),
)
SCRIPT_CALL = Signal(
    "TorchScript runs its ops in C++, where no function mode sees them.",
    *(Wrap(owner, "__call__") for owner in compiler.SCRIPT_CALLABLES),
)
FUNCTION_APPLY = Signal(
    "A custom autograd.Function is one op, and a mode sees only the ops inside it.",
    *(Wrap(owner, "apply", "classmethod") for owner in engine.APPLY_OWNERS),
)
FUNCTION_CONTEXT = Signal(
    "From torch 2.14, a name that was bound to `apply` leads straight into C++. The `forward` of"
    " such a Function is then wrapped too.",
    *[Wrap(engine.FunctionContext, "__init__")] * engine.APPLY_IS_NATIVE,
)
HAS_TORCH_FUNCTION = Signal(
    "Transformer layers leave their fused path under any mode, which would change results.",
    Wrap(torch.overrides, "has_torch_function"),
)
SAVED_TENSORS_HOOKS = Signal(
    "The probe must know all the code that its pass will run, a checkpointed block too.",
    Wrap(torch.autograd.graph.saved_tensors_hooks, "__enter__"),
)
RECURSION_LIMIT = Setting(
    sys.getrecursionlimit,
    sys.setrecursionlimit,
    lambda limit: min(2 * limit, 2**31 - 1),
    "A module call takes five frames where it took three, and recording an op takes more.",
)

# The training loop. Its backward passes reach a recorder through the function mode.
UNSEEN_BACKWARD = Signal(
    "On older versions of torch, `autograd.backward` reaches no mode.",
    *([] if engine.BACKWARD_REACHES_MODES else [WrapBody(torch.autograd.backward)]),
)
CONSTRUCT = Signal("The ops that set a model up are one event.", Wrap(nn.Module, "__init__"))
LOAD = Signal("Only its result says which keys were missing.", Wrap(nn.Module, "load_state_dict"))
FETCH = Signal(
    "A worker's batch is made in another process, and arrives through no op.",
    Wrap(DataLoader, "__iter__"),
    Wrap(internals.DataLoaderIterator, "__next__"),
)
ZERO_GRAD = Signal(
    "Where there are no gradients yet it runs no op.",
    Wrap(Optimizer, "zero_grad"),
    Wrap(nn.Module, "zero_grad"),
)
CLIP = Signal(
    "Its ops, several for each weight, are one event.",
    *(
        Wrap(internals.body_cell(getattr(nn.utils, name)), "cell_contents")
        for name in ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_")
    ),
)
BEFORE_UPDATE = Signal("It begins an optimizer's step.", Hook(register_optimizer_step_pre_hook))
AFTER_UPDATE = Signal("It ends an optimizer's step.", Hook(register_optimizer_step_post_hook))
SCHEDULE = Signal(
    "It runs no op. Several schedulers have a `step` of their own, and users add more.",
    find=lambda: [(kind, "step") for kind in family(LRScheduler) if "step" in vars(kind)],
)
SCALE = Signal("A step's loss is the one before scaling.", Wrap(GradScaler, "scale"))
UNSCALE = Signal("Gradients are in true units only after it.", Wrap(GradScaler, "unscale_"))
SCALER_STEP = Signal("An update that it skips reaches no hook.", Wrap(GradScaler, "step"))
RESCALE = Signal("Its ops are one event.", Wrap(GradScaler, "update"))
ANY_OPTIMIZER = Signal(
    "A finding marks where it is made. Updates and schedulers are patched only once there is one.",
    Wrap(Optimizer, internals.PREPARE_OPTIMIZER),
)
NEW_OPTIMIZER = Signal("`tracelab check` begins to record there.", Wrap(Optimizer, "__init__"))
TENSOR_BACKWARD = Signal("A watch or a script's driver may have no mode.", Wrap(Tensor, "backward"))
AUTOGRAD_BACKWARD = Signal(TENSOR_BACKWARD.reason, Wrap(torch.autograd, "backward"))
AUTOGRAD_GRAD = Signal(TENSOR_BACKWARD.reason, Wrap(torch.autograd, "grad"))

# Backward passes, and code that must leave nothing behind.
ENGINE = Signal(
    "Every pass goes through it, also one that a hook or a checkpoint starts.",
    Wrap(torch.autograd, engine.RUN_ENGINE),
)
FUNCTION_BACKWARD = Signal(
    "The probe runs a custom Function's backward, which may be written to run once.",
    *(Wrap(engine.FunctionContext, name) for name in engine.BACKWARD_METHODS),
)
SAVED_TENSORS = Signal(
    "Such a backward may write to what its forward saved.",
    Wrap(engine.FunctionContext, "saved_tensors", "property"),
)
OPEN_FILE = Signal(
    "Code that runs again may overwrite a file. A notebook has an `open` of its own.",
    *(Wrap(owner, "open") for owner in (builtins, io)),
    find=_if_imported(*ipython.OPEN_IN_CELLS),
)
WRITE_FILE = Signal(
    "These overwrite the file that their second argument names, without `open`.",
    WrapBody(torch.save),
    find=_if_imported("safetensors.torch", "serialize_file"),
)
MOVE_FILE = Signal(
    "A careful writer fills a new file, and then moves it over the old one.",
    *(Wrap(os, name) for name in ("replace", "rename")),
)

# The compiler.
COMPILE = Signal("Its first call loads the compiler.", Wrap(torch, "compile"))
FORCE_EAGER = Setting(
    compiler.compiler_stance,
    compiler.set_compiler_stance,
    compiler.eager_stance,
    "The compiler would go on to compile the recorder.",
)
COMPILED_CALL = Signal(
    "A watch leaves code compiled, and must step aside before that code runs.",
    find=_if_imported(compiler.EVAL_FRAME, compiler.CHOOSE_CALLBACK),
)
COMPILER_SWITCH = Signal(
    "It shows when compiled code has returned.",
    find=_if_imported(compiler.EVAL_FRAME, compiler.SWITCH_COMPILER),
)
EXPORT = Signal(
    "It reads the code that it is given, and must meet nothing of tracelab's there.",
    WrapBody(torch.export.export),
)

# Weights that move, and several ranks.
SWAP_TENSORS = Signal(
    "`model.to` would refuse a weight to which tracelab has a weak reference.",
    Wrap(torch.utils, "swap_tensors"),
)
OFFLOAD = Signal(
    "accelerate puts a new tensor in a weight's place for each call.",
    find=_if_imported("accelerate.hooks", "set_module_tensor_to_device"),
)
NEW_PROCESS_GROUP = Signal(
    "Collectives are patched only once there is a group.",
    find=_if_imported("torch.distributed.distributed_c10d", collectives.SET_DEFAULT_GROUP),
)
COLLECTIVE = Signal(
    "Not every function of torch.distributed reaches a mode, but each calls its group.",
    find=_methods("ProcessGroup", *collectives.COLLECTIVES, "barrier"),
)
WAIT = Signal("An asynchronous collective ends there.", find=_methods("Work", "wait"))
