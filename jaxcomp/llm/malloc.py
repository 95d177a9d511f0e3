"""Makes glibc give freed memory back, so that a plan from shapes can bound the resident size."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8
# Activations that replace narrower ones leave holes, which are given back at this interval.
TRIM_BYTES = 2**26
_allocated = 0


def use_one_arena() -> None:
    """By default each thread keeps what it frees. Call this before JAX starts its threads."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    global _allocated
    _allocated = 0
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def count(size: int) -> None:
    """Notes an allocation that will last. Trimming after each would cost many page faults."""
    global _allocated
    _allocated += size
    if _allocated >= TRIM_BYTES:
        trim()
