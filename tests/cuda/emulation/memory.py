"""Device memory that makes faults show: it starts as NaN and ends at a page that cannot be read."""

import ctypes
import mmap

from .state import STATE, NotModelled

LARGEST = 1 << 30
_libc = ctypes.CDLL(None)
_mappings, _sizes = {}, {}


def _rounded_up(size, multiple):
    return -(-size // multiple) * multiple


def allocate(size):
    if size > LARGEST and STATE.runs_kernels:
        raise NotModelled("arrays over 1 GiB")
    padded = _rounded_up(size, 16)
    usable = _rounded_up(padded, mmap.PAGESIZE)
    mapping = mmap.mmap(-1, usable + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    _libc.mprotect(ctypes.c_void_p(start + usable), ctypes.c_size_t(mmap.PAGESIZE), 0)
    if STATE.runs_kernels:
        ctypes.memset(start, 0xFF, usable)
    address = start + usable - padded
    _mappings[address], _sizes[address] = mapping, size
    STATE.live_bytes += size
    STATE.peak_bytes = max(STATE.peak_bytes, STATE.live_bytes)
    return address


def free(address):
    _mappings.pop(address, None)
    STATE.live_bytes -= _sizes.pop(address, 0)


def holds(address, size):
    """Whether these bytes lie within one allocation."""
    for start, mapping in list(_mappings.items()):
        end = ctypes.addressof(ctypes.c_char.from_buffer(mapping)) + len(mapping) - mmap.PAGESIZE
        if start <= address and address + size <= end:
            return True
    return False
