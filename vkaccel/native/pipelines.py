"""Compute pipelines, shared by everything on a device that runs the same Kernel."""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeAlias

from vkaccel.native.api import Structs, vk
from vkaccel.native.context import Context
from vkaccel.native.deadline import Lock
from vkaccel.native.pipeline_cache import PipelineCache
from vkaccel.plan.limits import FULL_SUBGROUPS
from vkaccel.plan.plan import Kernel
from vkaccel.spirv import Module

Progress: TypeAlias = Callable[[int, int], object]

_DESCRIPTOR_TYPES = {"parameters": "UNIFORM_BUFFER", "storage": "STORAGE_BUFFER", "texels": "STORAGE_TEXEL_BUFFER"}


@cache
def descriptor_type(binding: str) -> int:
    return int(getattr(vk, f"VK_DESCRIPTOR_TYPE_{_DESCRIPTOR_TYPES[binding]}"))


class Shader:
    def __init__(self, context: Context, module: Module) -> None:
        structs, code, stage = Structs(), module.code(), vk.VK_SHADER_STAGE_COMPUTE_BIT
        self.handle = context.create(
            self, "ShaderModule", codeSize=len(code), pCode=vk.ffi.from_buffer("uint32_t[]", code)
        )
        bindings = [
            {"binding": number, "descriptorType": descriptor_type(kind), "descriptorCount": 1, "stageFlags": stage}
            for number, kind in enumerate(module.bindings)
        ]
        self.set_layout = context.create(
            self,
            "DescriptorSetLayout",
            bindingCount=len(bindings),
            pBindings=structs.array("VkDescriptorSetLayoutBinding", bindings),
        )
        self.layout = context.create(
            self,
            "PipelineLayout",
            setLayoutCount=1,
            pSetLayouts=structs.array("VkDescriptorSetLayout", [self.set_layout]),
        )


class Pipeline:
    def __init__(self, context: Context, cache: PipelineCache, shader: Shader, kernel: Kernel) -> None:
        self.shader = shader
        structs, ids = Structs(), kernel.module.constants
        entries = [
            {"constantID": ids[name], "offset": 4 * i, "size": 4} for i, (name, _) in enumerate(kernel.constants)
        ]
        specialization = structs.new(
            "VkSpecializationInfo",
            mapEntryCount=len(entries),
            pMapEntries=structs.array("VkSpecializationMapEntry", entries),
            dataSize=4 * len(entries),
            pData=structs.array("uint32_t", [value & 0xFFFFFFFF for _, value in kernel.constants]),
        )
        stage = structs.new(
            "VkPipelineShaderStageCreateInfo",
            flags=vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
            * (FULL_SUBGROUPS in kernel.module.features),
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=shader.handle,
            pName=structs.text("main"),
            pSpecializationInfo=specialization,
        )
        info = structs.new("VkComputePipelineCreateInfo", stage=stage[0], layout=shader.layout)
        handle = vk.ffi.new("VkPipeline *")
        result = vk.vkCreateComputePipelines(context.handle, cache.handle, 1, info, vk.ffi.NULL, handle)
        context.check(result, f"compiling {kernel.module.name}")
        self.handle = context.adopt(self, "Pipeline", handle[0])


class Pipelines:
    def __init__(self, context: Context) -> None:
        self._context, self._cache = context, PipelineCache(context)
        self._lock = Lock()
        self._shaders = weakref.WeakValueDictionary[Module, Shader]()
        self._pipelines = weakref.WeakValueDictionary[Kernel, Pipeline]()

    def get(self, kernels: Iterable[Kernel], progress: Progress | None = None) -> dict[Kernel, Pipeline]:
        with self._lock:
            known = {kernel: self._pipelines.get(kernel) for kernel in kernels}
            found = {kernel: pipeline for kernel, pipeline in known.items() if pipeline is not None}
            shaders = {kernel: self._shader(kernel.module) for kernel in known if kernel not in found}
            if not shaders:
                return found

            def compiled(kernel: Kernel) -> Pipeline:
                return Pipeline(self._context, self._cache, shaders[kernel], kernel)

            # Drivers compile on the calling thread, without Python's lock.
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                pipelines = (pool.map if len(shaders) > 1 else map)(compiled, shaders)
                for done, (kernel, pipeline) in enumerate(zip(shaders, pipelines, strict=True), start=1):
                    found[kernel] = self._pipelines[kernel] = pipeline
                    if progress is not None:
                        progress(done, len(shaders))
            self._cache.save()
            _trim_heap()
            return found

    def _shader(self, module: Module) -> Shader:
        shader = self._shaders[module] = self._shaders.get(module) or Shader(self._context, module)
        return shader


def _trim_heap() -> None:
    """A driver's compiler frees up to hundreds of megabytes, which glibc would keep for threads that have ended."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
