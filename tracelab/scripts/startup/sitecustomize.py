"""Python runs this at its start, in each process below a checked script that `hooks.py` guards."""

import os
import runpy
import sys
from contextlib import suppress

_folder = os.path.dirname(__file__)
sys.path.remove(_folder)
# By its path, since this may be another Python, in which tracelab is not installed.
_hooks = runpy.run_path(os.path.join(os.path.dirname(_folder), "hooks.py"))
_hooks["install"](os.environ["TRACELAB_SUPERVISOR"])

# This file hides the user's own sitecustomize, which must run too.
_this = sys.modules.pop(__name__)
with suppress(ModuleNotFoundError):
    __import__(__name__)
sys.modules.setdefault(__name__, _this)
