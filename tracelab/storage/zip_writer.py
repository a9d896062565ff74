"""Writes a zip archive from front to back.

A trace has a member for each tensor. `zipfile` spends ten times as long on each as this does,
because it goes back to every header to fill it in.
"""

from __future__ import annotations

import struct
import time
import zlib
from typing import IO

_STORED, _DEFLATED = 0, 8
_FULL = 0xFFFFFFFF  # In a field of 32 bits this says that a zip64 record has the number.
_ZIP64_FROM = 2**31  # Some readers take those fields for signed.
_UNIX_ZIP64, _MODE = 3 << 8 | 45, 0o100600 << 16  # Who made a member, and its permissions.


class ZipWriter:
    """Add members with ASCII names, and then call `finish`."""

    def __init__(self, file: IO[bytes]) -> None:
        self.fingerprints: dict[str, tuple[int, int]] = {}  # Each member's checksum and size.
        self._file, self._offset, self._directory = file, 0, bytearray()
        year, month, day, hour, minute, second = time.localtime()[:6]
        date = max(year - 1980, 0) << 9 | month << 5 | day
        self._stamp = date << 16 | hour << 11 | minute << 5 | second // 2

    def add(self, name: str, data: bytes, deflated: bytes | None = None) -> None:
        """`deflated` is the raw deflate stream of `data`, to write in its place."""
        method, body = (_STORED, data) if deflated is None else (_DEFLATED, deflated)
        self.fingerprints[name] = checksum, _ = zlib.crc32(data), len(data)
        version, sizes, offset, local, central = 20, (len(body), len(data)), self._offset, b"", b""
        if max(*sizes, offset) >= _ZIP64_FROM:
            local = struct.pack("<2H2Q", 1, 16, len(data), len(body))
            central = struct.pack("<2H3Q", 1, 24, len(data), len(body), offset)
            version, sizes, offset = 45, (_FULL, _FULL), _FULL
        label = name.encode("ascii")
        both = struct.pack("<3H4IH", version, 0, method, self._stamp, checksum, *sizes, len(label))
        header = struct.pack("<4s24sH", b"PK\3\4", both, len(local)) + label + local
        entry = b"PK\1\2", _UNIX_ZIP64, both, len(central), _MODE, offset
        self._directory += struct.pack("<4sH24sH6x2I", *entry) + label + central
        self._offset += self._file.write(header) + self._file.write(body)

    def finish(self) -> None:
        count, size, start = len(self.fingerprints), len(self._directory), self._offset
        self._file.write(self._directory)
        if count >= 0xFFFF or start + size >= _ZIP64_FROM:
            record = b"PK\6\6", 44, _UNIX_ZIP64, 45, count, count, size, start
            self._file.write(struct.pack("<4sQ2H8x4Q", *record))
            self._file.write(struct.pack("<4s4xQI", b"PK\6\7", start + size, 1))
            count, size, start = 0xFFFF, _FULL, _FULL
        self._file.write(struct.pack("<4s4x2H2I2x", b"PK\5\6", count, count, size, start))
