"""Published models against ONNX Runtime. `make models` downloads and exports them, and runs these."""

import gc
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import vkaccel
from tests.support import ROOT, normal, run_python

EXPORTED = ROOT / ".tools" / "models"


def minilm(name="model"):
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


@cache
def session(model):
    return onnxruntime.InferenceSession(model)


def tokens(batch, length):
    ids, mask = np.random.default_rng(length).integers(1000, 30000, (batch, length)), np.ones((batch, length), np.int64)
    mask[1:, length // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}


def check(program, model, inputs):
    results = program.run(inputs)
    for result, expected in zip(results.values(), session(model).run(None, inputs), strict=True):
        np.testing.assert_allclose(result, expected, 0, 1e-4 * np.abs(expected).max(), strict=True)
    return results


def test_minilm(device):
    program = vkaccel.load(minilm(), device=device)
    assert program.inputs[0].shape == ("batch_size", "sequence_length")
    for shape in ((1, 128), (3, 21), (1, 1)):
        check(program, minilm(), tokens(*shape))


@pytest.mark.parametrize("name", ["resnet-50", "vit-base-patch16-224"])
def test_image_classifiers(device, name):
    model = EXPORTED / f"{name}.onnx"
    program = vkaccel.load(model, device=device)
    for batch in (1, 2):
        check(program, model, {"pixel_values": normal(batch, batch, 3, 224, 224)})


def test_distilgpt2_with_its_cache(device):
    model = EXPORTED / "distilgpt2.onnx"
    program, past = vkaccel.load(model, device=device), [np.zeros((1, 12, 0, 64), np.float32)] * 12
    for ids in ([464, 2068, 7586, 21831], [18045], [625, 262]):
        inputs = dict(zip((spec.name for spec in program.inputs), [np.array([ids]), *past], strict=True))
        _, *past = check(program, model, inputs).values()


def test_quantized_minilm(device):
    inputs, model = tokens(1, 128), minilm("model_quantized")
    (ours,), (theirs,) = vkaccel.load(model, device=device).run(inputs).values(), session(model).run(None, inputs)
    cosine = np.vdot(ours, theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs)
    print(f"cosine {cosine:.4f}")
    assert cosine >= 0.98


def test_each_quantized_node_given_the_oracles_inputs(device):
    model = onnx.load(minilm("model_quantized"))
    nodes = [node for node in model.graph.node if node.op_type in ("MatMulInteger", "DynamicQuantizeLinear")]
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    names = list({name: 0 for node in nodes for name in (*node.input, *node.output) if name not in weights})
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = dict(zip(names, session(model.SerializeToString()).run(names, tokens(1, 128)), strict=True))

    def declared(names):
        types = (onnx.helper.np_dtype_to_tensor_dtype(values[name].dtype) for name in names)
        return [onnx.helper.make_tensor_value_info(n, t, values[n].shape) for n, t in zip(names, types, strict=True)]

    assert len(nodes) == 60
    for node in nodes:
        given, fixed = [n for n in node.input if n in values], [weights[n] for n in node.input if n in weights]
        graph = onnx.helper.make_graph([node], "node", declared(given), declared(node.output), fixed)
        alone = onnx.helper.make_model(graph, opset_imports=model.opset_import).SerializeToString()
        for name, result in vkaccel.load(alone, device=device).run({n: values[n] for n in given}).items():
            steps = int(result.dtype == np.uint8)
            np.testing.assert_allclose(result.astype(float), values[name], 1e-6 * (result.dtype.kind == "f"), steps)


def test_many_lengths_share_weights_and_pipelines_and_leave_memory_bounded(own_device):
    program, backend, counts = vkaccel.load(minilm(), device=own_device), own_device._open_state(), []
    for number, length in enumerate([128, 7, 64, 33, 18, *np.random.default_rng(0).permutation(range(5, 205))]):
        program.output_specs(inputs := tokens(1, length))
        if number % 10 == 0:
            program.run(inputs)
        if number in (4, 100, 204):
            gc.collect()
            blocks = [block for blocks in backend.allocator._blocks.values() for block in blocks]
            counts.append((backend.context.live_objects["Pipeline"], sum(block.nbytes for block in blocks) >> 20))
    print(f"pipelines and MiB after 5, 101 and 205 lengths: {counts}")
    assert counts[2][0] <= counts[0][0] + 4 and counts[2][1] <= min(counts[1][1] + 64, 320)


def run_example(name, *arguments):
    done = run_python(f"import runpy, sys; sys.argv[1:] = {arguments!r}; runpy.run_path('examples/{name}.py')")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_embedding_example():
    cat, kitten, market = (float(line.split()[0]) for line in run_example("embeddings").splitlines())
    assert cat == pytest.approx(1) and kitten > 0.5 > 0.2 > market


def test_the_generation_example_gives_the_oracles_tokens():
    from tokenizers import Tokenizer

    tokenizer, model = Tokenizer.from_pretrained("distilbert/distilgpt2").compile(), EXPORTED / "distilgpt2.onnx"
    ids = new = tokenizer.encode(prompt := "The history of the graphics card began").ids
    names, past = [x.name for x in session(model).get_inputs()], [np.zeros((1, 12, 0, 64), np.float32)] * 12
    for _ in range(32):
        logits, *past = session(model).run(None, dict(zip(names, [np.array([new]), *past], strict=True)))
        ids = ids + (new := [int(logits[0, -1].argmax())])
    assert run_example("generate", str(model), prompt) == tokenizer.decode(ids) + "\n"
