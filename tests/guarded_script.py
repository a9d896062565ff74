"""Runs a script under the supervisor of `tracelab check`, without the seconds that torch takes.

python guarded_script.py SCRIPT
"""

import runpy
import sys

from tracelab.scripts.guard import run_guarded
from tracelab.scripts.guarded import CheckResult, finish, guard_files


def main(address, script):
    guard_files(address)
    runpy.run_path(script, run_name="__main__")
    finish(address, CheckResult(0))


if __name__ == "__main__":
    sys.exit(run_guarded("guarded_script", sys.argv[1]))
