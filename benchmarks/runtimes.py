"""Readies a workload on vkaccel or on a peer. Each function returns one that maps NumPy inputs to the NumPy output.

Peers get the workload as ONNX, with FP32 throughout and one CPU thread, and are set up to be as fast as they can be.
"""

import os
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import numpy as np


def vkaccel(workload, inputs, constants, folder):
    import vkaccel

    program = vkaccel.load(workload.graph(np.dtype(np.float32))[0])
    output = program.outputs[0].name
    return lambda feed: program.run(feed)[output]


def ncnn(workload, inputs, constants, folder):
    import ncnn

    onnx_file(workload, inputs, constants, folder)
    run_tool(Path(find_spec("pnnx").origin).parent / "pnnx", "model.onnx", "fp16=0", cwd=folder)
    # ncnn's MatMul layer has no Vulkan kernel and would silently run on the CPU; its Gemm layer has one.
    layers = folder / "model.ncnn.param"
    lines = [line.split() for line in layers.read_text().splitlines()]
    layers.write_text("".join(" ".join(["Gemm", *x[1:7]] if x[0] == "MatMul" else x) + "\n" for x in lines))

    if not ncnn.get_gpu_count():
        raise RuntimeError("ncnn sees no Vulkan device")
    net = ncnn.Net()
    net.opt.use_vulkan_compute, net.opt.num_threads = True, 1
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.set_vulkan_device(0)
    if net.load_param(str(layers)) or net.load_model(str(folder / "model.ncnn.bin")):
        raise RuntimeError("ncnn could not load the converted model")
    if on_cpu := {layer.type for layer in net.layers() if not layer.support_vulkan}:
        raise RuntimeError(f"ncnn would run {sorted(on_cpu)} on the CPU")

    def run(feed):
        with net.create_extractor() as extractor:
            for number, x in enumerate(feed.values()):
                mat = ncnn.Mat(x[0] if x.ndim > 1 and len(x) == 1 else x)
                # Its Vulkan path needs each channel to start on 16 bytes, as those of a clone do.
                extractor.input(f"in{number}", mat.clone() if mat.dims > 2 and mat.cstep % 4 else mat)
            return np.array(extractor.extract("out0")[1])

    return run


def iree(workload, inputs, constants, folder):
    import iree.runtime as rt

    tools = Path(sysconfig.get_path("scripts"))
    run_tool(tools / "iree-import-onnx", onnx_file(workload, inputs, constants, folder), "-o", "model.mlir", cwd=folder)
    run_tool(tools / "iree-compile", "model.mlir", "-o", "model.vmfb", "--iree-hal-target-device=vulkan", cwd=folder)
    config = rt.Config("vulkan")
    device, machine = config.device, config.vm_instance
    module = rt.VmModule.copy_buffer(machine, (folder / "model.vmfb").read_bytes())
    context = rt.VmContext(machine, [rt.create_hal_module(machine, device), module])
    entry = module.lookup_function("main")

    # Mapped buffers are reused, and the output is staged by hand: DeviceArray.to_host() fails on lavapipe.
    host = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
    usage = rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING
    views = [
        device.allocator.allocate_buffer_copy(host, usage, device, x, rt.HalElementType.FLOAT_32)
        for x in inputs.values()
    ]
    mapped = [view.map().asarray(x.shape, x.dtype) for view, x in zip(views, inputs.values(), strict=True)]
    semaphore, staging, step = device.create_semaphore(0), None, 0

    def run(feed):
        nonlocal staging, step
        arguments, results = rt.VmVariantList(len(views)), rt.VmVariantList(1)
        for view, target, x in zip(views, mapped, feed.values(), strict=True):
            target[...] = x
            arguments.push_ref(view)
        context.invoke(entry, arguments, results)
        output = results.get_as_object(0, rt.HalBufferView)
        staging = staging or device.allocator.allocate_buffer(host, usage, output.byte_length)
        step += 1
        done = rt.HalFence.create_at(semaphore, step)
        device.queue_copy(output.get_buffer(), staging, wait_semaphores=[], signal_semaphores=done)
        done.wait()
        return staging.map().asarray(output.shape, np.dtype(np.float32)).copy()

    return run


def webgpu(workload, inputs, constants, folder):
    """ONNX Runtime's WebGPU provider: Dawn on Vulkan."""
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    import onnxruntime
    import onnxruntime_ep_webgpu as provider

    onnxruntime.register_execution_provider_library("webgpu", provider.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider.get_ep_name()]
    options = one_thread(onnxruntime)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(devices[:1], {"dawnBackendType": "Vulkan"})
    session = onnxruntime.InferenceSession(
        onnx_file(workload, inputs, constants, folder), options, enable_fallback=False
    )
    return lambda feed: session.run(None, feed)[0]


def ggml(workload, inputs, constants, folder):
    """ggml's Vulkan back end, through the onnxruntime-ggml provider."""
    os.environ.setdefault("GGML_VK_VISIBLE_DEVICES", "0")  # or it skips CPU drivers
    os.environ["GGML_VK_DISABLE_F16"] = os.environ["GGML_VK_DISABLE_COOPMAT"] = "1"
    import onnxruntime
    import onnxruntime_ggml

    model, settings = onnx_file(workload, inputs, constants, folder), {"device": "gpu", "threads": 1, "weights": "f32"}
    session = onnxruntime_ggml.InferenceSession(model, settings, one_thread(onnxruntime), enable_fallback=False)
    return lambda feed: session.run(None, feed)[0]


PEERS = {"ncnn": ncnn, "iree": iree, "webgpu": webgpu, "ggml": ggml}


def onnx_file(workload, inputs, constants, folder) -> str:
    import onnx
    from onnx import helper

    def declared(name, array):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape)

    kind, attributes, settings = workload.onnx_node()
    settings = {f"setting{number}": np.asarray(value) for number, value in enumerate(settings)}
    graph = helper.make_graph(
        [helper.make_node(kind, [*inputs, *constants, *settings], ["y"], **attributes)],
        "main",
        [declared(name, array) for name, array in inputs.items()],
        [declared("y", workload.expected(**inputs, **constants))],
        [onnx.numpy_helper.from_array(array, name) for name, array in (constants | settings).items()],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "model.onnx"
    )
    return str(folder / "model.onnx")


def one_thread(onnxruntime):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return options


def run_tool(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{Path(command[0]).name} failed: {done.stderr[:300]}")
