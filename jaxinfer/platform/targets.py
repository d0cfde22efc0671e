"""The GPUs that can be compiled for on a machine without one."""

from typing import NamedTuple

from jaxinfer.errors import ConfigError


class Target(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    gigahertz: float
    mebibytes: int  # about what CUDA reports
    gigabytes_a_second: int
    l2_mebibytes: int
    shared_kibibytes: int  # of a multiprocessor
    shares_memory: bool = False  # with the host

    @property
    def memory(self) -> int:
        return self.mebibytes * 2**20

    @property
    def bandwidth(self) -> float:
        return self.gigabytes_a_second * 1e9

    def for_xla(self) -> str:
        """A GpuTargetConfigProto, as text."""
        major, minor = self.capability
        extension = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
        # With no allocator to ask, XLA reports an error for arrays beyond 80% of the GPU's memory.
        memory, shared = self.memory * 5 // 4, self.shared_kibibytes * 2**10
        return f"""
            platform_name: "CUDA"  device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 10 }}  runtime_version {{ major: 12 minor: 9 }}
            gpu_device_info {{
              name: "{self.name}"
              cuda_compute_capability {{
                major: {major}  minor: {minor}  feature_extension: {extension}
              }}
              driver_version: "13.0.0"  runtime_version: "12.9.0"  dnn_version: "9.10.0"
              core_count: {self.multiprocessors}  clock_rate_ghz: {self.gigahertz}
              fpus_per_core: {64 if self.capability == (8, 0) else 128}
              device_memory_size: {memory}  memory_bandwidth: {self.bandwidth:.0f}
              l2_cache_size: {self.l2_mebibytes * 2**20}
              shared_memory_per_core: {shared}  shared_memory_per_block: 49152
              shared_memory_per_block_optin: {shared - 2**10}
              registers_per_core_limit: 65536  registers_per_block_limit: 65536
              threads_per_warp: 32  threads_per_block_limit: 1024
              threads_per_core_limit: {2048 if self.shared_kibibytes > 100 else 1536}
              thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
              block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
            }}"""


TARGETS = {
    "t4": Target("Tesla T4", (7, 5), 40, 1.59, 15_095, 320, 4, 64),
    "a100": Target("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1.41, 81_157, 2039, 40, 164),
    "rtx3090": Target("NVIDIA GeForce RTX 3090", (8, 6), 82, 1.7, 24_120, 936, 6, 100),
    "l4": Target("NVIDIA L4", (8, 9), 58, 2.04, 22_560, 300, 48, 100),
    "rtx4090": Target("NVIDIA GeForce RTX 4090", (8, 9), 128, 2.52, 24_080, 1008, 72, 100),
    "h100": Target("NVIDIA H100 80GB HBM3", (9, 0), 132, 1.98, 81_008, 3352, 50, 228),
    "h200": Target("NVIDIA H200", (9, 0), 132, 1.98, 143_150, 4800, 50, 228),
    "b200": Target("NVIDIA B200", (10, 0), 148, 1.97, 182_631, 7672, 126, 228),
    "rtx5090": Target("NVIDIA GeForce RTX 5090", (12, 0), 170, 2.41, 32_100, 1792, 96, 100),
    "dgx-spark": Target("NVIDIA GB10", (12, 1), 48, 2.42, 122_500, 273, 24, 100, True),
}


def find_target(name: str) -> Target:
    if name.lower() not in TARGETS:
        raise ConfigError(f"the target {name!r} is unknown; jaxinfer knows {', '.join(TARGETS)}")
    return TARGETS[name.lower()]
