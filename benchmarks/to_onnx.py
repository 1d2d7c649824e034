"""Writes the ONNX equivalent of a TOSA image network, for the peers: to_onnx.py FOLDER OUT.onnx

It is in NCHW, as they prefer, and computes only the first output, which is all that they are asked for.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from vkaccel.formats import read_model
from vkaccel.passes import prepare


def converted(graph) -> onnx.ModelProto:
    constants, nodes, weights = dict(graph.constants), [], []
    images = {graph.inputs[0].name}  # the tensors that are in NCHW

    def add(kind, *inputs, result=None, **attributes):
        names = [value if isinstance(value, str) else f"w{len(nodes)}_{n}" for n, value in enumerate(inputs)]
        weights.extend(
            onnx.numpy_helper.from_array(np.asarray(x), n) for n, x in zip(names, inputs, strict=True) if x is not n
        )
        nodes.append(helper.make_node(kind, names, [result or f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    for operator in graph.operators:
        (result,), (x, *others), given = (
            operator.outputs,
            (constants.get(n, n) for n in operator.inputs),
            operator.attributes,
        )
        shape, kind = graph.tensors[result].shape, operator.kind
        sliding = (
            {"strides": given["stride"], "pads": given["pad"][::2] + given["pad"][1::2]} if "stride" in given else {}
        )
        if not isinstance(x, str):  # weights behind a CAST or a RESHAPE
            constants[result] = x.astype(np.float32).reshape(shape)
            continue
        if kind in ("CONV2D", "DEPTHWISE_CONV2D"):
            kernel = others[0].transpose((0, 3, 1, 2) if kind == "CONV2D" else (2, 3, 0, 1))
            groups, bias = 1 if kind == "CONV2D" else len(kernel), np.broadcast_to(others[1], len(kernel))
            add("Conv", x, kernel, bias, result=result, kernel_shape=kernel.shape[2:], group=groups, **sliding)
        elif kind == "CLAMP" and given["max_val"] > 1e30:
            add("Relu", x, result=result)
        elif kind == "CLAMP":
            add("Clip", x, np.float32(given["min_val"]), np.float32(given["max_val"]), result=result)
        elif kind == "MAX_POOL2D":
            add("MaxPool", x, result=result, kernel_shape=given["kernel"], **sliding)
        elif kind == "PAD":
            add(
                "Pad", x, others[0].reshape(4, 2)[[0, 3, 1, 2]].T.ravel(), np.float32(0), result=result, mode="constant"
            )
        elif kind == "REDUCE_SUM":
            add("ReduceSum", x, result=result, axes=[given["axis"] + 1])
        elif kind == "RESHAPE":
            flat = add("Transpose", x, perm=(0, 2, 3, 1)) if x in images and max(graph.tensors[x].shape[1:3]) > 1 else x
            add("Reshape", flat, np.int64((1, shape[3], 1, 1) if len(shape) == 4 else shape), result=result)
        else:
            others = [
                other if isinstance(other, str) else other.reshape(())
                for other in others[: 1 if kind == "MUL" else None]
            ]
            add(kind.title(), x, *others, result=result, **given)
        images |= {result} if len(shape) == 4 else set()

    def declared(spec):
        shape = [spec.shape[axis] for axis in (0, 3, 1, 2)] if spec.name in images else spec.shape
        return [helper.make_tensor_value_info(spec.name, onnx.TensorProto.FLOAT, shape)]

    body = helper.make_graph(nodes, "main", declared(graph.inputs[0]), declared(graph.outputs[0]), weights)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 12)], ir_version=8)


def main(folder: Path, target: Path) -> None:
    import onnxruntime

    files, graph = json.loads((folder / "desc.json").read_text()), read_model(folder / "model.tosa")
    onnx.save(converted(prepare(replace(graph, outputs=graph.outputs[:1]))), target)
    inputs = {files["ifm_name"][0]: np.ascontiguousarray(np.load(folder / files["ifm_file"][0]).transpose(0, 3, 1, 2))}
    np.savez(target.with_suffix(".npz"), **inputs)
    expected = np.load(folder / files["ofm_file"][0])
    (result,) = onnxruntime.InferenceSession(target).run(None, inputs)
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
