"""A logical device, and the lifetime of the objects made on it."""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from vkaccel.errors import DeviceError, DeviceLostError
from vkaccel.native.adapters import Adapter
from vkaccel.native.api import Handle, Structs, check, vk
from vkaccel.native.features import enabling
from vkaccel.native.instance import forked

PORTABILITY_SUBSET = "VK_KHR_portability_subset"

_contexts: "weakref.WeakSet[Context]" = weakref.WeakSet()


def when_collected(owner: object, action: Callable[..., object], *arguments: Any) -> None:
    """Not at exit, when the driver may be gone, and not in a forked child, which lacks the driver's threads."""
    weakref.finalize(owner, in_process, os.getpid(), action, *arguments).atexit = False


def in_process(pid: int, action: Callable[..., object], *arguments: Any) -> None:
    if os.getpid() == pid:
        action(*arguments)


class Context:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.failure: DeviceError | None = None  # once set, it stays
        self.live_objects = Counter[str]()  # by kind, for leak checks
        self._counting = threading.RLock()  # a collection can start while it is held

        structs = Structs()
        priority = structs.array("float", [1.0])
        queues = [{"queueFamilyIndex": n, "queueCount": 1, "pQueuePriorities": priority} for n in adapter.families]
        features, extensions = enabling(structs, adapter.limits.features)
        extensions += adapter.extensions & {PORTABILITY_SUBSET}
        info = structs.new(
            "VkDeviceCreateInfo",
            pNext=features,
            queueCreateInfoCount=len(queues),
            pQueueCreateInfos=structs.array("VkDeviceQueueCreateInfo", queues),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=structs.texts(extensions),
        )
        handle = vk.ffi.new("VkDevice *")
        check(vk.vkCreateDevice(adapter.handle, info, vk.ffi.NULL, handle), f"opening {adapter.info.name}")
        self.handle = handle[0]
        when_collected(self, vk.vkDestroyDevice, self.handle, vk.ffi.NULL)
        _contexts.add(self)

    def ensure_usable(self) -> None:
        if self.failure is not None:
            raise type(self.failure)(*self.failure.args)

    def check(self, result: int, doing: str) -> None:
        try:
            check(result, doing)
        except DeviceLostError as error:
            self.failure = DeviceLostError(*error.args)  # a copy, since a traceback would keep its frames alive
            raise

    def create(self, owner: object, kind: str, **fields: Any) -> Handle:
        """A Vk`kind` made from the fields of its create-info, and destroyed when `owner` is collected."""
        self.ensure_usable()
        structs, handle = Structs(), vk.ffi.new(f"Vk{kind} *")
        result = getattr(vk, f"vkCreate{kind}")(
            self.handle, structs.new(f"Vk{kind}CreateInfo", **fields), vk.ffi.NULL, handle
        )
        self.check(result, f"creating a {kind}")
        return self.adopt(owner, kind, handle[0])

    def adopt(self, owner: object, kind: str, handle: Handle) -> Handle:
        self._count(kind, +1)
        when_collected(owner, self._destroy, kind, handle)
        return handle

    def _destroy(self, kind: str, handle: Handle) -> None:
        getattr(vk, "vkFreeMemory" if kind == "DeviceMemory" else f"vkDestroy{kind}")(self.handle, handle, vk.ffi.NULL)
        self._count(kind, -1)

    def _count(self, kind: str, change: int) -> None:
        with self._counting:
            self.live_objects[kind] += change


def _disown_after_fork() -> None:
    for context in _contexts:
        context.failure = forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
