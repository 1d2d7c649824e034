"""Small ONNX models, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import vkaccel


def parsed(text, opset=20, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items())
    return model


def oracle(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def one_node(kind, operands, settings=(), results=(None,), opset=20, **attributes):
    """`operands` are inputs, and `settings` are initializers. `results` are dtypes, or None for the first operand's."""
    inputs = {f"x{number}": np.asarray(x) for number, x in enumerate(operands)}
    fixed = {f"s{number}": np.asarray(x) for number, x in enumerate(settings) if x is not None}
    names = [*inputs, *(f"s{number}" * (x is not None) for number, x in enumerate(settings))]

    def declared(name, dtype, shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    outputs = [declared(f"y{number}", dtype or inputs["x0"].dtype, None) for number, dtype in enumerate(results)]
    node = helper.make_node(kind, names, [output.name for output in outputs], **attributes)
    graph = helper.make_graph(
        [node],
        "main",
        [declared(name, x.dtype, x.shape) for name, x in inputs.items()],
        outputs,
        [numpy_helper.from_array(x, name) for name, x in fixed.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), inputs


def run(model, inputs, device):
    return list(vkaccel.load(model.SerializeToString(), device=device).run(inputs).values())


def assert_agree(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        if wanted.dtype.kind == "f":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(result, wanted, 0, 2e-5 * largest, strict=True)
        else:
            np.testing.assert_array_equal(result, wanted, strict=True)


def check(device, model, inputs):
    assert_agree(run(model, inputs, device), oracle(model, inputs))
