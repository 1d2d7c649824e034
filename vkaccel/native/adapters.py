"""Physical devices: what they are, what they can do, and which is best."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from vkaccel.errors import DeviceError, InputError, NoDeviceError
from vkaccel.native.api import Handle, Structs, listing, text, vk
from vkaccel.native.features import matrix_shapes, offered
from vkaccel.native.instance import API_VERSION, instance, no_driver
from vkaccel.plan.limits import ARITHMETIC, DOT_PRODUCTS, IEEE_FLOATS, MATRICES, ROUND_TO_EVEN, SHUFFLE, DeviceLimits

Kind: TypeAlias = Literal["discrete", "integrated", "virtual", "cpu", "other"]

_KINDS: dict[int, Kind] = {2: "discrete", 1: "integrated", 3: "virtual", 4: "cpu", 0: "other"}  # best first
_RANKS = {kind: rank for rank, kind in enumerate(_KINDS.values())}


@dataclass(frozen=True)
class DeviceInfo:
    index: int  # in the order of `vkaccel.devices()`
    name: str
    kind: Kind
    uuid: str
    driver: str
    api_version: str
    memory_bytes: int  # of the largest device-local heap
    subgroup_size: int


Selector: TypeAlias = int | str | uuid.UUID | DeviceInfo


@dataclass(frozen=True)
class Adapter:
    handle: Handle
    info: DeviceInfo
    limits: DeviceLimits
    extensions: frozenset[str]
    queue_family: int
    cache_key: str  # changes whenever compiled pipelines would
    tick_seconds: float  # of its timestamps
    tick_bits: int  # 0 if it has no timestamps
    upload_family: int | None = None  # that of a copy engine, which works beside the compute queue

    @property
    def families(self) -> list[int]:
        return sorted({self.queue_family, self.queue_family if self.upload_family is None else self.upload_family})


def adapters() -> list[Adapter]:
    """The devices that meet the baseline, best first."""
    started = instance()
    try:
        handles = listing("VkPhysicalDevice", vk.vkEnumeratePhysicalDevices, started)
    except DeviceError as error:  # what the loader says when every driver finds no hardware
        raise no_driver() from error
    described = [_describe(handle) for handle in handles]
    usable = [adapter for adapter in described if isinstance(adapter, Adapter)]
    if not usable:
        reasons = "; ".join(map(str, described))
        raise NoDeviceError(f"no device is usable: {reasons}. Update its driver") if described else no_driver()
    return ranked(usable)


def ranked(found: Sequence[Adapter]) -> list[Adapter]:
    ordered = sorted(found, key=lambda adapter: (_RANKS[adapter.info.kind], -adapter.info.memory_bytes))
    return [replace(adapter, info=replace(adapter.info, index=index)) for index, adapter in enumerate(ordered)]


def select(found: Sequence[Adapter], selector: Selector) -> Adapter:
    """Digits are an index if there is such a device, and otherwise part of a name, like "4090"."""
    if isinstance(selector, DeviceInfo | np.integer):
        selector = selector.index if isinstance(selector, DeviceInfo) else int(selector)
    if isinstance(selector, bool) or not isinstance(selector, int | str | uuid.UUID):
        raise InputError(f"a device is selected by index, part of its name, or UUID, not by {selector!r}")
    wanted = str(selector).strip().casefold()
    matches = [adapter for adapter in found if wanted == str(adapter.info.index)]
    # One digit is always an index: it would match some name by accident.
    if not isinstance(selector, int) and not (wanted.isdigit() and len(wanted) == 1):
        matches += [a for a in found if wanted.removeprefix("gpu-").replace("-", "") == a.info.uuid.replace("-", "")]
        matches += [adapter for adapter in found if wanted in adapter.info.name.casefold()]
    if not matches:
        known = ", ".join(f"{adapter.info.index}: {adapter.info.name}" for adapter in found)
        raise NoDeviceError(f"no device matches {selector!r}; choose from {known}")
    return matches[0]


def _describe(handle: Handle) -> Adapter | str:
    """An Adapter, or why the device cannot be used."""
    structs = Structs()
    query = structs.new("VkPhysicalDeviceProperties2")
    core = query.properties
    vk.vkGetPhysicalDeviceProperties(handle, vk.ffi.addressof(core))
    name, version = text(core.deviceName), f"{core.apiVersion >> 22 & 127}.{core.apiVersion >> 12 & 1023}"
    if core.apiVersion < API_VERSION:
        return f"{name} has Vulkan {version}, and 1.2 is needed"
    families = listing("VkQueueFamilyProperties", vk.vkGetPhysicalDeviceQueueFamilyProperties, handle)
    computing = [index for index, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
    if not computing:
        return f"{name} has no compute queue"

    listed = listing("VkExtensionProperties", vk.vkEnumerateDeviceExtensionProperties, handle, vk.ffi.NULL)
    extensions = frozenset(text(extension.extensionName) for extension in listed)
    sizes = structs.new("VkPhysicalDeviceSubgroupSizeControlProperties")
    v11 = structs.new("VkPhysicalDeviceVulkan11Properties")
    dots = structs.new("VkPhysicalDeviceShaderIntegerDotProductProperties")
    for extension, part in (("VK_EXT_subgroup_size_control", sizes), ("VK_KHR_shader_integer_dot_product", dots)):
        if extension in extensions:
            part.pNext, v11.pNext = v11.pNext, part
    query.pNext = v12 = structs.new("VkPhysicalDeviceVulkan12Properties", pNext=v11)
    vk.vkGetPhysicalDeviceProperties2(handle, query)
    memory = structs.new("VkPhysicalDeviceMemoryProperties")
    vk.vkGetPhysicalDeviceMemoryProperties(handle, memory)
    heaps = memory.memoryHeaps[0 : memory.memoryHeapCount]

    kind = _KINDS.get(core.deviceType, "other")
    info = DeviceInfo(
        index=0,
        name=name,
        kind=kind,
        uuid=str(uuid.UUID(bytes=bytes(vk.ffi.buffer(v11.deviceUUID)))),
        driver=f"{text(v12.driverName)} {text(v12.driverInfo)}".strip(),
        api_version=version,
        memory_bytes=max(heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT),
        subgroup_size=v11.subgroupSize,
    )
    features = {feature for feature in (IEEE_FLOATS, ROUND_TO_EVEN) if getattr(v12, feature)}
    operations = {SHUFFLE: vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT, ARITHMETIC: vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT}
    features |= {feature for feature, bit in operations.items() if v11.subgroupSupportedOperations & bit}
    features |= offered(handle, extensions)
    # A GPU that only emulates them is faster without. A CPU runs those kernels only when they are forced on it.
    if kind != "cpu" and not dots.integerDotProduct4x8BitPackedSignedAccelerated:
        features.discard(DOT_PRODUCTS)
    if kind == "cpu" and v11.subgroupSize != 8:  # Mesa 26 offers them at 16 lanes too, where its compiler crashes
        features.discard(MATRICES)
    half_matrix, byte_matrix = matrix_shapes(handle) if MATRICES in features else (None, None)
    reported = core.limits
    limits = DeviceLimits(
        kernel_class="cpu" if kind == "cpu" else "gpu",
        features=frozenset(features),
        # No property says so. Mesa 22's lavapipe, which does not, has Vulkan 1.3, and Mesa 26's has 1.4.
        fuses_multiply_add=kind != "cpu" or core.apiVersion >= 1 << 22 | 4 << 12,
        # CPU drivers use the processor's IEEE instructions, though no property says so.
        exact_division=kind == "cpu",
        half_subnormals=kind == "cpu" or bool(v12.shaderDenormPreserveFloat16),
        subgroup_size=sizes.minSubgroupSize or v11.subgroupSize,
        full_subgroup=v11.subgroupSize,
        half_matrix=half_matrix,
        byte_matrix=byte_matrix,
        max_invocations=reported.maxComputeWorkGroupInvocations,
        max_workgroup_size=(reported.maxComputeWorkGroupSize[0], reported.maxComputeWorkGroupSize[1]),
        max_workgroups=tuple(reported.maxComputeWorkGroupCount),
        max_shared_bytes=reported.maxComputeSharedMemorySize,
        max_buffer_range=reported.maxStorageBufferRange,
        max_texels=reported.maxTexelBufferElements,
        max_allocation=min(v11.maxMemoryAllocationSize, 2**32 - 2**16),
        offset_alignment=max(16, reported.minStorageBufferOffsetAlignment, reported.minTexelBufferOffsetAlignment),
        max_submit_work=DeviceLimits.max_submit_work * (10 if kind == "discrete" else 1),
    )
    build = bytes(vk.ffi.buffer(core.pipelineCacheUUID)).hex()
    cache_key = f"{core.vendorID:x}-{core.deviceID:x}-{core.driverVersion:x}-{build}"
    clock = reported.timestampPeriod * 1e-9, families[computing[0]].timestampValidBits
    kinds = vk.VK_QUEUE_GRAPHICS_BIT | vk.VK_QUEUE_COMPUTE_BIT | vk.VK_QUEUE_TRANSFER_BIT
    copying = (index for index, family in enumerate(families) if family.queueFlags & kinds == vk.VK_QUEUE_TRANSFER_BIT)
    upload_family = next(copying, None) if kind == "discrete" else None
    return Adapter(handle, info, limits, extensions, computing[0], cache_key, *clock, upload_family)
