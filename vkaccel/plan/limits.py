"""All that lowering knows of a device."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

SHUFFLE = "subgroupShuffle"
INT64 = "shaderInt64"
IEEE_FLOATS = "shaderSignedZeroInfNanPreserveFloat32"
ROUND_TO_EVEN = "shaderRoundingModeRTEFloat32"
ARITHMETIC = "subgroupArithmetic"
FULL_SUBGROUPS = "computeFullSubgroups"
DOT_PRODUCTS = "shaderIntegerDotProduct"
MATRICES = "cooperativeMatrix"
GPU_EXTRAS = (MATRICES, DOT_PRODUCTS, FULL_SUBGROUPS)  # what the basic GPU kernels do without


class MatrixShape(NamedTuple):
    m: int
    n: int
    k: int

    @property
    def constants(self) -> dict[str, int]:
        return {"MATRIX_M": self.m, "MATRIX_N": self.n, "MATRIX_K": self.k}


@dataclass(frozen=True)
class DeviceLimits:
    """Plain data, so that a plan can be made for a device that is not there. The defaults fit a modest GPU."""

    kernel_class: Literal["cpu", "gpu"] = "gpu"
    features: frozenset[str] = frozenset({SHUFFLE, INT64, IEEE_FLOATS, ROUND_TO_EVEN})
    fuses_multiply_add: bool = True  # it only steers tuning
    exact_division: bool = False  # its FP32 quotients and square roots are rounded to nearest
    half_subnormals: bool = True  # it does not flush FP16's subnormals
    subgroup_size: int = 4  # the smallest that the driver may pick
    full_subgroup: int = 4  # the size in a pipeline that asks for whole subgroups
    half_matrix: MatrixShape | None = None  # of cooperative matrices
    byte_matrix: MatrixShape | None = None
    max_invocations: int = 128
    max_workgroup_size: tuple[int, int] = (128, 128)
    max_workgroups: tuple[int, int, int] = (65535, 65535, 65535)
    max_shared_bytes: int = 16384
    max_buffer_range: int = 2**27
    max_texels: int = 2**16
    max_allocation: int = 2**30
    offset_alignment: int = 256
    # Mesa 22's lavapipe silently ends an invocation's loops after 65,535 trips in all.
    max_loop_trips: int = 2**15
    # In floating-point operations. It keeps a submit far below the two seconds after which desktops reset a GPU.
    max_submit_work: int = 2 * 10**10
    tuned: Mapping[str, str] = field(default_factory=dict, compare=False)  # the way that was measured fastest, by site

    def without(self, *features: str) -> "DeviceLimits":
        return replace(self, features=self.features.difference(features))

    @property
    def lanes(self) -> int:
        """The width of a workgroup on a CPU, where a subgroup is one SIMD register."""
        return min(self.subgroup_size, 16)

    @property
    def least_range(self) -> int:
        """What a binding of either kind can cover."""
        return min(self.binding_range(False), self.binding_range(self.kernel_class == "cpu"))

    @cached_property
    def whole_tensor_bytes(self) -> int:
        """The largest tensor that one binding of either kind can cover."""
        return min(self.least_range, self.max_allocation) // 256 * 256

    def binding_range(self, texels: bool) -> int:
        """In bytes. Kernels address a binding with signed 32-bit numbers."""
        return min(16 * self.max_texels if texels else self.max_buffer_range, 2**31 - 2**16)


TYPICAL_GPU = DeviceLimits(
    subgroup_size=32,
    full_subgroup=32,
    max_invocations=1024,
    max_workgroup_size=(1024, 1024),
    max_shared_bytes=32768,
    max_buffer_range=2**31,
    max_texels=2**27,
    max_allocation=2**32 - 2**16,
    max_submit_work=10 * DeviceLimits.max_submit_work,
)
