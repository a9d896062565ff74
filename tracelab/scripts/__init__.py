"""Runs scripts that know nothing of tracelab: `tracelab run` and `tracelab check`.

A check takes three processes, and only the last imports torch.

    guard.py        the command. It waits, and passes signals on
    supervisor.py   saves each file before the script changes it, and puts it back at the end
    check.py        the script, recorded for its first steps

The supervisor hears of a change from the kernel (`syscalls.py`), or else from hooks in the
script's Python (`hooks.py`). Both feed one `Journal`, which `restore.py` undoes.
"""
