"""Sets up this process's devices, and joins it to the others."""

import argparse
import contextlib
import os

import jax

from jaxcomp.llm.job import distributed


def start(args: argparse.Namespace) -> None:
    """JAX must not have run anything yet, unless the caller has set all this up."""
    given = args.hosts > 1, args.coordinator is not None, args.host_index is not None
    if any(given) and not all(given):
        raise ValueError("Several hosts need all of --hosts, --coordinator and --host-index.")
    if all(given) and args.host_index >= args.hosts:
        raise ValueError(f"--host-index must be below --hosts, which is {args.hosts}.")
    if all(given) and not args.coordinator.rpartition(":")[2].isdecimal():
        raise ValueError(f"--coordinator is ADDRESS:PORT, not {args.coordinator!r}.")
    if not any(given) and not jax.distributed.is_initialized() and (hosts := _pod_hosts()) > 1:
        raise ValueError(distributed.unjoined(hosts))
    if args.devices:
        with contextlib.suppress(RuntimeError):  # The devices exist already.
            jax.config.update("jax_num_cpu_devices", max(args.devices // args.hosts, 1))
    if all(given):
        # Its handler of SIGTERM would keep the process alive.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(
            args.coordinator,
            args.hosts,
            args.host_index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=args.coordinator,
        )


def _pod_hosts() -> int:
    """How many hosts the environment names. Starting the TPU would wait for them all."""
    if "tpu" not in (jax.config.values["jax_platforms"] or "tpu"):
        return 1
    if "1,1,1" in map(os.environ.get, ("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS")):
        return 1
    names = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES", "")
    return len(names.split(","))
