"""Devices that exist only for the compiler."""

from jax.experimental import topologies

GPU_DESCRIPTION = """
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared}
  shared_memory_per_core: {shared_per_core} core_count: {cores} fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 2000000000000 l2_cache_size: 40000000 clock_rate_ghz: 1.5
  device_memory_size: 80000000000 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability {{ {capability} }}
}}
platform_name: "CUDA" device_description_str: "{name}"
"""
GPUS = {
    "h100": ("NVIDIA H100", "major: 9 feature_extension: ACCELERATED_FEATURES", 232448, 132),
    "b200": ("NVIDIA B200", "major: 10 feature_extension: ACCELERATED_FEATURES", 232448, 148),
    "a100": ("NVIDIA A100", "major: 8", 166912, 108),
    "l4": ("NVIDIA L4", "major: 8 minor: 9", 101376, 58),
}


def describe(target: str, count: int) -> list:
    """Returns this many of "v5e" or of one of `GPUS`."""
    if target == "v5e":
        return topologies.get_topology_desc(f"v5e:2x{count // 2}", "tpu").devices
    name, capability, shared, cores = GPUS[target]
    config = GPU_DESCRIPTION.format(
        name=name, capability=capability, shared=shared, shared_per_core=shared + 1024, cores=cores
    )
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    ).devices
