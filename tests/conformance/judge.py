"""Runs one conformance test through the public API, and judges it."""

from collections import deque

import numpy as np

import vkaccel
from tests import reference
from vkaccel.formats import read_model
from vkaccel.native.instance import validation_messages

# Neighbouring tests differ only in their data, and share pipelines as long as some Program holds them.
_recent_programs = deque(maxlen=4)


def judge(case, data, device):
    """Why the test fails, or None. `data` is the folder that `case.prepare` has filled."""
    try:
        results = run(case, data, device)
    except vkaccel.InvalidGraphError as error:
        # Lacking data is an InvalidGraphError too, but not the one that a negative test is about.
        return None if case.negative and "bytes of values" not in str(error) else repr(error)
    except vkaccel.Error as error:
        return repr(error)
    if validation_messages:
        return validation_messages.pop()
    if case.negative:
        return f"it ran, though: {case.description['expected_failure_desc']}"
    for name in case.description["ofm_name"]:
        path = data / "ours.npy"
        reference.save(path, results[name])
        problem = case.verify(data, name, path)
        path.unlink()
        if problem:
            return problem
    return None


def run(case, data, device):
    model, description = data / case.description["tosa_file"], case.description
    specs = read_model(model).tensors
    arrays = {
        name: reference.load(data / file, specs[name].dtype).reshape(specs[name].shape)
        for name, file in zip(description["ifm_name"], description["ifm_file"], strict=True)
    }
    generated = description.get("meta", {}).get("data_gen", {}).get("tensors", {})
    constants = {
        name: arrays.pop(name) for name in list(arrays) if generated.get(name, {}).get("input_type") == "CONSTANT"
    }
    program = vkaccel.load(model, device=device, constants=constants)
    _recent_programs.append(program)
    out = {spec.name: device.tensor(poison(spec)) for spec in program.outputs}
    return {name: tensor.numpy() for name, tensor in program.submit(arrays, out).result().items()}


def poison(spec):
    """Large, finite and unlikely."""
    return np.full(spec.nbytes, 1 if spec.dtype == bool else 0x5A, np.uint8).view(spec.dtype).reshape(spec.shape)
