"""Change what stands behind a library's mapping of a file. Only Linux lists a process's mappings."""

from __future__ import annotations

import ctypes
import mmap
import os
from pathlib import Path
from typing import NamedTuple

_MAP_FIXED = 0x10


class Mapping(NamedTuple):
    address: int
    size: int
    offset: int  # in the file

    def replace_with(self, descriptor: int) -> None:
        """Show another file there, read-only, in one step."""
        call = ctypes.CDLL(None, use_errno=True).mmap
        call.restype = ctypes.c_void_p
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if (
            call(*self._arguments(), mmap.PROT_READ, flags, descriptor, ctypes.c_long(self.offset))
            != self.address
        ):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def release(self) -> None:
        """Its pages leave this process, and are read from the file again if they are needed."""
        ctypes.CDLL(None).madvise(*self._arguments(), mmap.MADV_DONTNEED)

    def _arguments(self) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
        return ctypes.c_void_p(self.address), ctypes.c_size_t(self.size)


def can_map(descriptor: int) -> bool:
    """Some file systems, such as a few that FUSE serves, cannot."""
    try:
        mmap.mmap(descriptor, 1, access=mmap.ACCESS_READ).close()
    except OSError:
        return False
    return Path("/proc/self/maps").exists()


def read_only_mappings(descriptor: int, label: str) -> list[Mapping]:
    """Those of an anonymous file."""
    wanted, found = os.fstat(descriptor).st_ino, []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, offset, _, inode, *name = line.decode(errors="replace").split()
        if int(inode) == wanted and label in "".join(name) and "w" not in access:
            start, stop = (int(end, 16) for end in span.split("-"))
            found.append(Mapping(start, stop - start, int(offset, 16)))
    return found
