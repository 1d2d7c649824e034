"""Property sets like those of real devices, and a check of a plan against one. None has been read off hardware here."""

import math
import operator
from dataclasses import replace
from functools import cache

from scripts.build_shaders import instructions
from vkaccel.lowering.memory import lay_out
from vkaccel.plan import limits as features
from vkaccel.plan.limits import DeviceLimits, MatrixShape

SUBGROUPS = DeviceLimits.features | {features.ARITHMETIC, features.FULL_SUBGROUPS, "shaderFloat16", "shaderInt8"}
EVERYTHING = SUBGROUPS | {features.DOT_PRODUCTS, features.MATRICES, "vulkanMemoryModel"}
SQUARE = MatrixShape(16, 16, 16)
DESKTOP = replace(features.TYPICAL_GPU, features=EVERYTHING, max_shared_bytes=65536, offset_alignment=16)
RDNA = replace(DESKTOP, half_matrix=SQUARE, byte_matrix=SQUARE, max_buffer_range=2**32 - 1, max_texels=2**32 - 1)
DEVICES = {
    "NVIDIA": replace(DESKTOP, max_shared_bytes=49152, half_matrix=SQUARE, byte_matrix=MatrixShape(16, 16, 32)),
    "AMD wave 32": RDNA,
    "AMD wave 64": replace(RDNA, full_subgroup=64),
    "Intel": replace(DESKTOP, subgroup_size=8, half_matrix=MatrixShape(8, 8, 16), byte_matrix=MatrixShape(8, 8, 32)),
    "Apple": replace(features.TYPICAL_GPU, features=SUBGROUPS, subgroup_size=4, max_submit_work=2 * 10**10),
    "Mali": DeviceLimits(
        features=SUBGROUPS | {features.DOT_PRODUCTS},
        subgroup_size=16,
        full_subgroup=16,
        max_invocations=512,
        max_workgroup_size=(512, 512),
        max_shared_bytes=32768,
        max_buffer_range=2**28,
        offset_alignment=64,
    ),
    "subgroups of 128": replace(
        DESKTOP, subgroup_size=64, full_subgroup=128, half_matrix=SQUARE, max_shared_bytes=32768
    ),
    "the least that Vulkan allows": DeviceLimits(features=frozenset(), subgroup_size=1, full_subgroup=1),
}

# The operations that appear in specialization constants, by SPIR-V opcode.
OPERATIONS = {
    128: operator.add,
    130: operator.sub,
    132: operator.mul,
    134: operator.floordiv,
    169: lambda condition, a, b: a if condition else b,
    172: operator.gt,
}


@cache
def workgroup(kernel):
    """Its size along each axis, and its bytes of shared memory, read from the specialized module itself."""
    given = {kernel.module.constants[name]: value for name, value in kernel.constants}
    ids, values, sizes, pointees, shared, size_id = {}, {}, {}, {}, 0, None
    for opcode, words in instructions(kernel.module.code()):
        match opcode, words:
            case 71, (target, 1, number):  # OpDecorate SpecId
                ids[target] = number
            case 71, (target, 11, 25):  # OpDecorate BuiltIn WorkgroupSize
                size_id = target
            case 43 | 50, (_, result, value, *_):  # OpConstant, OpSpecConstant
                values[result] = given.get(ids.get(result), value)
            case 44 | 51, (_, result, *parts):  # their composites
                values[result] = [values.get(part) for part in parts]
            case 52, (_, result, operation, *operands) if operation in OPERATIONS and values.keys() >= set(operands):
                values[result] = OPERATIONS[operation](*map(values.get, operands))
            case 21 | 22, (result, bits, *_):  # OpTypeInt, OpTypeFloat
                sizes[result] = bits // 8
            case 23, (result, element, count) if element in sizes:  # OpTypeVector
                sizes[result] = sizes[element] * count
            case 28, (result, element, length) if element in sizes and length in values:  # OpTypeArray
                sizes[result] = sizes[element] * values[length]
            case 32, (result, _, pointee):  # OpTypePointer
                pointees[result] = pointee
            case 59, (pointer, _, 4):  # OpVariable in Workgroup storage
                shared += sizes[pointees[pointer]]
            case 54, _:  # OpFunction
                break
    return values[size_id], shared


def assert_within(plan, limits):
    arena, stages = lay_out(plan)
    assert all(size <= limits.max_allocation for size in arena.pool_sizes)
    for submit in (submit for submits in stages for submit in submits):
        assert sum(step.dispatch.work for step in submit) <= limits.max_submit_work
    for dispatch in plan.dispatches:
        module, (size, shared_bytes) = dispatch.kernel.module, workgroup(dispatch.kernel)
        assert module.features <= limits.features and module.bindings.count("storage") <= 16
        assert math.prod(size) <= limits.max_invocations and all(map(operator.le, size, limits.max_workgroup_size))
        assert features.FULL_SUBGROUPS not in module.features or size[0] % limits.full_subgroup == 0
        assert features.SHUFFLE not in module.features or "texels" not in module.name or size[0] <= limits.subgroup_size
        assert shared_bytes <= limits.max_shared_bytes
        assert all(0 < count <= most for count, most in zip(dispatch.workgroups, limits.max_workgroups, strict=True))
        assert dispatch.loop_trips <= limits.max_loop_trips
        for binding, window in dispatch.windows.items():
            assert window.offset % limits.offset_alignment == 0
            assert window.offset + window.nbytes <= window.storage.nbytes <= limits.max_allocation
            assert window.nbytes <= (
                limits.max_texels * 16 if module.bindings[binding] == "texels" else limits.max_buffer_range
            )
