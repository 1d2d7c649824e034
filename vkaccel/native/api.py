"""Vulkan's C interface, through the `vulkan` package, which is imported on first use."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

from vkaccel.errors import DeviceError, DeviceLostError, NoDeviceError, OutOfMemoryError

Handle: TypeAlias = Any

INSTALL_ADVICE = {
    "darwin": "run `brew install molten-vk vulkan-loader`, and add Homebrew's lib folder to DYLD_LIBRARY_PATH",
    "win32": "install the current driver from your GPU's maker",
}.get(
    sys.platform, "install your GPU's Vulkan driver (Debian, Ubuntu: `sudo apt install libvulkan1 mesa-vulkan-drivers`)"
)


def _package() -> Any:
    try:
        import vulkan
    except OSError as error:
        raise NoDeviceError(f"the Vulkan loader was not found; {INSTALL_ADVICE}") from error
    return vulkan


class _Vulkan:
    """`vk.vkName` is a raw function, `vk.VK_NAME` a constant, and `vk.ffi` their cffi interface.

    The package's own wrappers are slower, and let nested structures be collected while pointers to them live.
    """

    def __getattr__(self, name: str) -> Any:
        package = _package()
        value = getattr(package.lib, name) if hasattr(package.lib, name) else getattr(package, name)
        setattr(self, name, value)
        return value


vk = _Vulkan()


class Structs:
    """Makes C structures, and keeps them and all that they point to alive for as long as it lives."""

    def __init__(self) -> None:
        self._alive: list[Any] = []

    def new(self, kind: str, /, **fields: Any) -> Any:
        """A pointer to a structure, with its sType set."""
        return self.array(kind, [fields])

    def array(self, kind: str, items: list[Any]) -> Any:
        """A C array of numbers, handles, or structures given as dicts."""
        if (structure_type := _structure_type(kind)) is not None:
            items = [{"sType": structure_type, **fields} for fields in items]
        array = vk.ffi.new(f"{kind}[]", items)
        self._alive.append(array)
        return array + 0

    def text(self, text: str) -> Any:
        return self.array("char", [bytes([byte]) for byte in text.encode() + b"\0"])

    def texts(self, texts: list[str]) -> Any:
        return self.array("char *", [self.text(text) for text in texts])


@cache
def _structure_type(kind: str) -> int | None:
    fields = getattr(vk.ffi.typeof(kind), "fields", None)
    return int(getattr(_package(), kind)().sType) if fields and fields[0][0] == "sType" else None


def number_of(handle: Handle) -> int:
    return int(vk.ffi.cast("uint64_t", handle))


def text(characters: Any) -> str:
    return bytes(vk.ffi.string(characters)).decode(errors="replace")


def listing(kind: str, function: Callable[..., int | None], *arguments: Any) -> list[Any]:
    """Vulkan's idiom of asking for a count and then for the items."""
    count = vk.ffi.new("uint32_t *")
    check(function(*arguments, count, vk.ffi.NULL) or 0, f"listing each {kind}")
    blank = {} if (structure_type := _structure_type(kind)) is None else {"sType": structure_type}
    items = vk.ffi.new(f"{kind}[]", [blank] * count[0] if blank else count[0])
    check(function(*arguments, count, items) or 0, f"listing each {kind}")
    return [vk.ffi.new(f"{kind} *", items[index])[0] for index in range(count[0])]


def check(result: int, doing: str) -> None:
    if result >= 0:
        return
    name = vk.ffi.string(vk.ffi.cast("VkResult", result))
    if name == "VK_ERROR_DEVICE_LOST":
        raise DeviceLostError(f"the device was lost while {doing}; open a new Device and load the model again")
    if "OUT_OF" in name or name == "VK_ERROR_TOO_MANY_OBJECTS":
        raise OutOfMemoryError(
            f"out of memory while {doing} ({name}); close Tensors and Programs that you are done with"
        )
    raise DeviceError(f"Vulkan failed while {doing}: {name}")
