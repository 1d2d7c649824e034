"""The process's one Vulkan instance. It is never destroyed: some drivers do not survive being unloaded and reloaded."""

import logging
import os
import threading
from collections import deque
from functools import cache
from typing import Any

from vkaccel.errors import DeviceError, NoDeviceError
from vkaccel.native.api import INSTALL_ADVICE, Handle, Structs, check, listing, text, vk

API_VERSION = 1 << 22 | 2 << 12
VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
PORTABILITY_ENUMERATION = "VK_KHR_portability_enumeration"

# The latest complaints of the validation layer, which VKACCEL_VALIDATE=1 turns on. They are logged too.
validation_messages: deque[str] = deque(maxlen=100)

_lock = threading.Lock()


def instance() -> Handle:
    with _lock:
        handle, pid, _ = _instance()
    if pid != os.getpid():
        raise forked()
    return handle


def forked() -> DeviceError:
    return DeviceError("Vulkan cannot be used after fork; start workers with the 'spawn' method")


def offered_extensions() -> set[str]:
    found = listing("VkExtensionProperties", vk.vkEnumerateInstanceExtensionProperties, vk.ffi.NULL)
    return {text(extension.extensionName) for extension in found}


@cache
def _instance() -> tuple[Handle, int, object]:
    """The handle, the process that made it, and the callback that must live as long."""
    structs = Structs()
    info = structs.new(
        "VkInstanceCreateInfo",
        pApplicationInfo=structs.new("VkApplicationInfo", pEngineName=structs.text("vkaccel"), apiVersion=API_VERSION),
    )
    extensions = []
    if PORTABILITY_ENUMERATION in offered_extensions():  # without it, the loader hides MoltenVK
        extensions.append(PORTABILITY_ENUMERATION)
        info.flags = vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR
    validating = os.environ.get("VKACCEL_VALIDATE", "0") not in ("", "0")
    if validating:
        extensions += _request_validation(structs, info)
    info.enabledExtensionCount, info.ppEnabledExtensionNames = len(extensions), structs.texts(extensions)

    handle = vk.ffi.new("VkInstance *")
    result = vk.vkCreateInstance(info, vk.ffi.NULL, handle)
    if validating and result in (vk.VK_ERROR_LAYER_NOT_PRESENT, vk.VK_ERROR_EXTENSION_NOT_PRESENT):
        raise DeviceError(f"VKACCEL_VALIDATE needs {VALIDATION_LAYER}; install it (Debian: vulkan-validationlayers)")
    if result in (vk.VK_ERROR_INCOMPATIBLE_DRIVER, vk.VK_ERROR_INITIALIZATION_FAILED):
        raise no_driver()
    check(result, "starting")
    return handle[0], os.getpid(), _listen(handle[0]) if validating else None


def no_driver() -> NoDeviceError:
    overrides = [name for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES") if os.environ.get(name)]
    advice = f"correct or unset {overrides[0]} ({os.environ[overrides[0]]!r})" if overrides else INSTALL_ADVICE
    return NoDeviceError(f"no Vulkan driver offers a device; {advice}")


def _request_validation(structs: Structs, info: Any) -> list[str]:
    # Newer layers check what shaders read and write only when asked.
    os.environ.setdefault("VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC", "true")
    checks = structs.array(
        "VkValidationFeatureEnableEXT", [vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
    )
    info.pNext = structs.new(
        "VkValidationFeaturesEXT", enabledValidationFeatureCount=1, pEnabledValidationFeatures=checks
    )
    info.enabledLayerCount, info.ppEnabledLayerNames = 1, structs.texts([VALIDATION_LAYER])
    return ["VK_EXT_debug_utils", "VK_EXT_validation_features"]


def _listen(handle: Handle) -> object:
    def report(_severity: int, _kinds: int, data: Any, _user: Any) -> int:
        validation_messages.append(message := text(data.pMessage))
        logging.getLogger("vkaccel").warning("%s", message)
        return 0

    structs = Structs()
    callback = vk.ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", report)
    info = structs.new(
        "VkDebugUtilsMessengerCreateInfoEXT",
        messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
        pfnUserCallback=callback,
    )
    address = vk.vkGetInstanceProcAddr(handle, b"vkCreateDebugUtilsMessengerEXT")
    create = vk.ffi.cast("PFN_vkCreateDebugUtilsMessengerEXT", address)
    check(create(handle, info, vk.ffi.NULL, vk.ffi.new("VkDebugUtilsMessengerEXT *")), "listening to validation")
    return callback
