"""Folders of files, and all that must be the same about them after a check."""

import os
import stat
from pathlib import Path


def make(folder, files):
    """`files` maps names to bytes. Everything gets an old time, so that any change shows."""
    for name, data in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    for number, path in enumerate([folder, *sorted(Path(folder).rglob("*"))]):
        os.utime(path, (10**9 + number, 10**9 + number), follow_symlinks=False)


def state(folder):
    found = {}
    for path in [Path(folder), *Path(folder).rglob("*")]:
        status = path.lstat()
        facts = [status.st_mode, status.st_mtime_ns, status.st_uid]
        if not stat.S_ISDIR(status.st_mode):
            facts += [status.st_ino, status.st_nlink]
        if stat.S_ISLNK(status.st_mode):
            facts.append(os.readlink(path))
        elif stat.S_ISREG(status.st_mode):
            facts.append(hash(path.read_bytes()))
        found[str(path.relative_to(folder))] = facts
    return found
