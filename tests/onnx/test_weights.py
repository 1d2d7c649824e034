"""Weights stay in the model's file, and go to the device a piece at a time."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import vkaccel
from tests.onnx.models import assert_agree, parsed
from tests.support import normal, run_python
from vkaccel.runtime.plans import PATIENCE

MEASURE = """
import json, threading, numpy as np, onnx, vkaccel
from tests.support import anonymous_bytes

device, done, peak = vkaccel.Device(), threading.Event(), 0
before = anonymous_bytes()
with device.tensor(np.broadcast_to(np.float32(1), 2**25)):
    is_counted = anonymous_bytes() > before + 2**26  # some drivers keep the device's memory in the process's own
before = anonymous_bytes()

def watch():
    global peak
    while not done.wait(0.001):
        peak = max(peak, anonymous_bytes())

threading.Thread(target=watch, daemon=True).start()
program = vkaccel.load({path!r}, device=device)
(spec,) = program.inputs
for batch in (1, 9) if spec.shape[0] == "n" else (1,):
    (y,) = program.run({{"x": np.ones((batch, *spec.shape[1:]), spec.dtype)}}).values()
done.set()
on_device = sum(x.nbytes for x in device._open_state().constants.values())
before += on_device * is_counted
print(json.dumps([peak - before, anonymous_bytes() - before, on_device, float(y[0].mean())]))
"""
GIB = 2**30


def layers(batch):
    nodes = " ".join(f"t{n + 1} = MatMul(t{n}, w{n})" for n in range(4))
    weights = {f"w{n}": np.full((8192, 8192), (n + 1) / 8192, np.float32) for n in range(4)}
    return parsed(f"g (float[{batch}, 8192] x) => (float[] t4) {{ t0 = Abs(x) {nodes} }}", **weights), 24


def table(batch):
    rows = np.arange(2**18, dtype=np.float32)[:, None] + np.zeros(1024, np.float32)
    return parsed(f"g (int64[{batch}] x) => (float[] y) {{ y = Gather(w, x) }}", w=rows), 1


@pytest.mark.large
@pytest.mark.parametrize(("make", "batch", "external"), [(layers, 1, True), (layers, "n", False), (table, "n", False)])
def test_a_large_model_has_no_copy_on_the_host(selector, tmp_path, make, batch, external):
    model, expected = make(batch)
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=external, location="weights")
    del model
    done = run_python(MEASURE.format(path=str(path)))
    for file in tmp_path.iterdir():
        file.unlink()
    assert done.returncode == 0, done.stderr
    peak, afterwards, on_device, result = json.loads(done.stdout)
    print(f"{peak / GIB:.3f} GiB at the peak and {afterwards / GIB:.3f} afterwards, beside {on_device / GIB:.3f}")
    assert result == pytest.approx(expected, 1e-4)
    assert peak <= 0.3 * GIB and abs(afterwards) <= 0.05 * GIB and on_device <= 1.01 * GIB


def linear(weights, batch="n"):
    return parsed(f"g (float[{batch}, 2048] x) => (float[] y) {{ y = MatMul(x, big) }}", big=weights)


@pytest.mark.parametrize("batch", [1, "n"])
def test_a_weight_that_is_too_large_is_refused_by_name(own_device, batch):
    own_device.limits = replace(own_device.limits, max_allocation=2**20)
    with pytest.raises(vkaccel.UnsupportedError, match="'big'"):
        vkaccel.load(linear(normal(0, 2048, 256), batch).SerializeToString(), device=own_device)


@pytest.mark.parametrize("columns", [16, 2560], ids=["copied", "mapped"])
def test_a_file_that_is_replaced_or_rewritten_never_gives_other_weights(device, tmp_path, columns):
    weights, path, x = normal(0, 2048, columns), tmp_path / "model.onnx", normal(1, 3, 2048)
    onnx.save(linear(weights), path)
    replaced = vkaccel.load(path, device=device)
    path.unlink()
    onnx.save(linear(-weights), path)
    assert_agree(replaced.run({"x": x}).values(), [x @ weights])

    rewritten, planned = (vkaccel.load(path, device=device) for _ in range(2))
    planned.run({"x": x})
    path.write_bytes(b"short")
    for _ in range(PATIENCE + 2):  # it would rather have a plan for one row, but can do without
        assert_agree(planned.run({"x": x[:1]}).values(), [x[:1] @ -weights])
    if columns == 16:
        assert_agree(rewritten.run({"x": x}).values(), [x @ -weights])
    else:
        with pytest.raises(vkaccel.InputError, match=r"model\.onnx"):
            rewritten.run({"x": x})
