"""What a job may use of this machine, or of one that is only planned for."""

import os
from pathlib import Path

import jax

from jaxcomp.llm.options import parse_size
from jaxcomp.llm.settings import Machine

PLATFORMS = "cpu", "gpu", "tpu"
# What JAX may use of an 80 GB GPU by default, and of a v5e chip.
_USUAL_DEVICES = {"gpu": 60 * 10**9, "tpu": int(15.75 * 2**30)}
# The rest is for fragmentation and, on the host, for other programs.
_DEVICE_SHARE, _HOST_SHARE = 0.9, 0.8


def describe(
    platform: str | None = None,
    memory_limit: int | str | None = None,
    host_memory_limit: int | str | None = None,
    processes: int = 1,
) -> Machine:
    """Fills in the limits that are not given, for one of the processes that share this machine."""
    if platform not in (None, *PLATFORMS):
        raise ValueError(f"Unknown platform {platform!r}. Choose from {', '.join(PLATFORMS)}.")
    device, host = (
        None if size is None else parse_size(size) for size in (memory_limit, host_memory_limit)
    )
    # A plan for a named platform starts no accelerator, which may be busy or wait for its pod.
    is_present = platform is None
    here, platform = platform in (None, "cpu"), platform or jax.default_backend()
    if platform == "cpu":
        host, device = device or host, None
    elif device is None:
        found = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") if here else None
        device = int(_DEVICE_SHARE * (found or _USUAL_DEVICES[platform]))
    if host is None and here:
        host = int(_HOST_SHARE * host_memory()) // processes
    return Machine(platform, device, host, is_present)


def host_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or less if a container or a scheduler's control group caps it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            own = Path(group.lstrip("/"))
            files = (
                root / "sys/fs/cgroup" / controller / each / name for each in (own, *own.parents)
            )
            texts = (file.read_text().strip() for file in files if file.exists())
            limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)
