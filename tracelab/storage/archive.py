"""The zip container: written atomically, and checked as it is read."""

from __future__ import annotations

import os
import secrets
import stat
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, TypeAlias

from tracelab.compat.collector import without_collector
from tracelab.storage import codec
from tracelab.storage.members import FileChangedError, Members, fingerprints_of, rescue
from tracelab.storage.schema.common import VERSION

MANIFEST, VIEW = "trace.json", "view.json"
MOST_JSON_BYTES = 2**31
_MOST_RATIO = 200  # Real manifests shrink about 15 times.
_PAUSES = (0.01, 0.05, 0.2, 0.75)  # Seconds between attempts to replace a file.
_DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError, RuntimeError, ArithmeticError),
    *(EOFError, OSError, zlib.error, zipfile.BadZipFile),
)
StrPath = str | os.PathLike[str]
Manifest: TypeAlias = dict[str, Any]  # Parsed JSON. Only its format and version are checked.


def expand(path: StrPath) -> Path:
    """Fill in `{rank}`, so that each process of a distributed run has its own file."""
    from torch import distributed

    text = os.fspath(path)
    running = distributed.is_available() and distributed.is_initialized()
    rank = distributed.get_rank() if running else os.environ.get("RANK", 0)
    return Path(text.replace("{rank}", str(rank))).expanduser()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    path = path.resolve()  # Write through a symbolic link, not over it.
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if path.exists() and not path.is_file():
        raise (IsADirectoryError if path.is_dir() else OSError)(
            f"Cannot write {path}: it is not a regular file."
        )
    partial = path.with_name(f".tracelab-{secrets.token_hex(6)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            partial.chmod(stat.S_IMODE(path.stat().st_mode))
        _replace(partial, path)
    except BaseException:
        with suppress(OSError):
            partial.chmod(stat.S_IREAD | stat.S_IWRITE)  # Windows deletes no read-only file.
        partial.unlink(missing_ok=True)
        raise


def _replace(partial: Path, path: Path) -> None:
    """Windows refuses while any program has either file open, as a virus scanner briefly does."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return os.replace(partial, path)
        time.sleep(pause)
    try:
        os.replace(partial, path)
    except PermissionError as error:
        raise PermissionError(
            f"Cannot write {path}: it is protected, or another program has it open."
        ) from error


@contextmanager
def writing(path: Path) -> Iterator[zipfile.ZipFile]:
    """An archive that takes the place of `path` once the caller has added its members."""
    with replacing(path) as file:
        # Given a file that can seek, zipfile goes back to each header, which takes twice as long.
        stream: Any = SimpleNamespace(write=file.write, flush=file.flush)
        with zipfile.ZipFile(stream, "w") as zipped:
            yield zipped
        rescue(path, fingerprints_of(zipped))


def add_manifest(zipped: zipfile.ZipFile, manifest: object) -> None:
    data = codec.dumps(manifest)
    if len(data) > MOST_JSON_BYTES:
        raise ValueError("Cannot save this trace: its JSON is past the limit of 2 GiB. Trace less.")
    # A reader refuses JSON that packs suspiciously well, so such JSON is stored as it is.
    may_pack = _may_unpack(len(data), 0) or _may_unpack(
        len(data), len(zlib.compress(data, 1, -zlib.MAX_WBITS))
    )
    zipped.writestr(MANIFEST, data, zipfile.ZIP_DEFLATED if may_pack else zipfile.ZIP_STORED, 1)


def add_view(zipped: zipfile.ZipFile, view: object) -> None:
    zipped.writestr(VIEW, codec.dumps(view), zipfile.ZIP_DEFLATED, 1)


def _may_unpack(size: int, packed_size: int) -> bool:
    return size <= min(MOST_JSON_BYTES, max(2**24, _MOST_RATIO * packed_size))


@contextmanager
def blaming(path: StrPath) -> Iterator[None]:
    """Turn whatever a damaged file causes into one ValueError that names it."""
    try:
        yield
    except (FileChangedError, PermissionError):
        raise
    except _DAMAGE as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{os.fspath(path)} is damaged: {cause}.") from error


def open_archive(path: Path) -> tuple[Members, Manifest]:
    """The archive's members and its manifest, of a format and version that this tracelab reads."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a trace file: it is a folder or a device.")
    with path.open("rb") as file:
        start = file.read(4)
    if start != b"PK\x03\x04":
        raise ValueError(
            f"{path} is not a trace file: it is {'no zip archive' if start else 'empty'}."
        )
    try:
        members = Members(path)
    except _DAMAGE as error:
        raise ValueError(f"{path} is cut short or damaged: {error}.") from error
    return members, _manifest(members, path)


def _manifest(members: Members, path: Path) -> Manifest:
    if MANIFEST not in members.entries:
        raise ValueError(f"{path} is not a trace file: the zip archive has no {MANIFEST}.")
    entry = members.entries[MANIFEST]
    if not _may_unpack(entry.file_size, entry.compress_size):
        raise ValueError(
            f"{path} is past the limit: its JSON would unpack to {entry.file_size:,} bytes. "
            f"The limit is 2 GiB, and above 16 MiB, {_MOST_RATIO} times the packed size."
        )
    with blaming(path), without_collector():
        manifest = codec.loads(members.read(MANIFEST))
    if not isinstance(manifest, dict) or not str(manifest.get("format")).startswith("tracelab"):
        raise ValueError(f"{path} is not a trace file: its {MANIFEST} is of another format.")
    version = manifest.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"{path} is damaged: {version!r:.40} is not a format version.")
    if version > VERSION:
        raise ValueError(
            f"{path} is from a newer tracelab: it has format version {version}, "
            f"and this one reads up to {VERSION}. Upgrade tracelab."
        )
    return manifest
