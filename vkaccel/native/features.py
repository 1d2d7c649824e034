"""The optional features that kernels use: which a device offers, and how they are turned on."""

from collections.abc import Collection
from typing import Any

from vkaccel.native.api import Handle, Structs, listing, vk
from vkaccel.native.instance import instance
from vkaccel.plan.limits import DOT_PRODUCTS, FULL_SUBGROUPS, INT64, MATRICES, MatrixShape

# Each is the field of that name in a structure, which comes with an extension or with Vulkan 1.2.
_FIELDS = {
    "VkPhysicalDeviceVulkan12Features": (None, ("shaderFloat16", "shaderInt8", "vulkanMemoryModel")),
    "VkPhysicalDeviceSubgroupSizeControlFeatures": ("VK_EXT_subgroup_size_control", (FULL_SUBGROUPS,)),
    "VkPhysicalDeviceShaderIntegerDotProductFeatures": ("VK_KHR_shader_integer_dot_product", (DOT_PRODUCTS,)),
    "VkPhysicalDeviceCooperativeMatrixFeaturesKHR": ("VK_KHR_cooperative_matrix", (MATRICES,)),
}


def offered(handle: Handle, extensions: Collection[str]) -> set[str]:
    structs, found = Structs(), dict[str, Any]()
    query = structs.new("VkPhysicalDeviceFeatures2")
    for kind, (extension, names) in _FIELDS.items():
        if extension is None or extension in extensions:
            query.pNext = part = structs.new(kind, pNext=query.pNext)
            found |= dict.fromkeys(names, part)
    vk.vkGetPhysicalDeviceFeatures2(handle, query)
    # With the memory model on, the atomics of every kernel need its device scope.
    found["vulkanMemoryModel"].vulkanMemoryModel &= found["vulkanMemoryModel"].vulkanMemoryModelDeviceScope
    return {name for name, part in {**found, INT64: query.features}.items() if getattr(part, name)}


def enabling(structs: Structs, features: Collection[str]) -> tuple[Any, list[str]]:
    """The pNext chain and the extensions for a device's create-info."""
    chain, extensions = structs.new("VkPhysicalDeviceFeatures2"), list[str]()
    chain.features.shaderInt64 = INT64 in features
    for kind, (extension, names) in _FIELDS.items():
        fields = {name: True for name in names if name in features}
        if extension is None:  # Vulkan 1.2 requires the first
            fields |= {
                "uniformBufferStandardLayout": True,
                "vulkanMemoryModelDeviceScope": "vulkanMemoryModel" in fields,
            }
        if fields:
            chain.pNext = structs.new(kind, pNext=chain.pNext, **fields)
            extensions += filter(None, [extension])
    return chain, extensions


def matrix_shapes(handle: Handle) -> list[MatrixShape | None]:
    """The largest that the kernels can use, for FP16 summed in FP32, and for signed bytes."""
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    function = vk.ffi.cast(f"PFN_{name}", vk.vkGetInstanceProcAddr(instance(), name.encode()))
    found, shapes = listing("VkCooperativeMatrixPropertiesKHR", function, handle), []
    for factor, total, deepest in (("FLOAT16", "FLOAT32", 16), ("SINT8", "SINT32", 32)):
        types = [getattr(vk, f"VK_COMPONENT_TYPE_{kind}_KHR") for kind in (factor, factor, total, total)]
        usable = [
            MatrixShape(each.MSize, each.NSize, each.KSize)
            for each in found
            if [each.AType, each.BType, each.CType, each.ResultType] == types
            and (each.scope, each.saturatingAccumulation) == (vk.VK_SCOPE_SUBGROUP_KHR, False)
            and {each.MSize, each.NSize} <= {8, 16}
            and each.KSize in (8, 16, deepest)
        ]
        shapes.append(max(usable, default=None))
    return shapes
