"""The zip container: written atomically, and read with suspicion."""

from __future__ import annotations

import json
import os
import secrets
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tracelab.storage.document import VERSION, dumps

MANIFEST = "trace.json"
MOST_JSON_BYTES = 2**31
_MOST_RATIO = 200  # Real manifests shrink about 15 times.
_DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError, RuntimeError, ArithmeticError),
    *(EOFError, OSError, zlib.error, zipfile.BadZipFile),
)
FilePath = str | os.PathLike[str]


def expand(path: FilePath) -> Path:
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
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing(path: Path, manifest: Any) -> Iterator[zipfile.ZipFile]:
    """The manifest comes first, so that a viewer need not download the tensors."""
    data = dumps(manifest)
    if len(data) > MOST_JSON_BYTES:
        raise ValueError(f"Cannot write {path}: its JSON is past the limit of 2 GiB. Trace less.")
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        is_repetitive = len(data) > 2**24 and len(zlib.compress(data, 1)) * _MOST_RATIO < len(data)
        method = zipfile.ZIP_STORED if is_repetitive else zipfile.ZIP_DEFLATED
        archive.writestr(MANIFEST, data, method, compresslevel=1)
        yield archive


@contextmanager
def blaming(path: FilePath) -> Iterator[None]:
    """Turn whatever a damaged file causes into one ValueError that names it."""
    try:
        yield
    except _DAMAGE as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{os.fspath(path)} is damaged: {cause}.") from error


def open_archive(path: Path) -> tuple[zipfile.ZipFile, Any]:
    """The archive and its manifest, of a format and version that this tracelab reads."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a trace file: it is a folder or a device.")
    with path.open("rb") as file:
        start = file.read(4)
    if start != b"PK\x03\x04":
        raise ValueError(
            f"{path} is not a trace file: it is {'no zip archive' if start else 'empty'}."
        )
    try:
        archive = zipfile.ZipFile(path)
    except _DAMAGE as error:
        raise ValueError(f"{path} is cut short or damaged: {error}.") from error
    try:
        return archive, _manifest(archive, path)
    except BaseException:
        archive.close()
        raise


def _manifest(archive: zipfile.ZipFile, path: Path) -> Any:
    if MANIFEST not in archive.namelist():
        raise ValueError(f"{path} is not a trace file: the zip archive has no {MANIFEST}.")
    entry = archive.getinfo(MANIFEST)
    if entry.file_size > min(MOST_JSON_BYTES, max(2**24, _MOST_RATIO * entry.compress_size)):
        raise ValueError(
            f"{path} is past the limit: its JSON would unpack to {entry.file_size:,} bytes. "
            f"The limit is 2 GiB, and above 16 MiB, {_MOST_RATIO} times the packed size."
        )
    with blaming(path), archive.open(entry) as file:
        manifest = json.loads(file.read(entry.file_size + 1))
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
