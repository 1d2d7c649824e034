PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
GLSLANG_VERSION := $(shell sed -n 's/^glslang = "\(.*\)"/\1/p' shaders/manifest.toml)
GLSLANG ?= .tools/glslang-$(GLSLANG_VERSION)/bin/glslang
MESA26 := .tools/mesa26
PEERS := .tools/peers
NETWORKS := .tools/networks
MODELS := .tools/models
ZOO := .tools/zoo
NEWEST := .tools/newest

.PHONY: demo test conformance onnx-suite onnx-graphs models fuzz soak lint bench shaders setup system mesa26

demo: setup
	$(BIN)/python examples/demo.py

# ARGS="-m 'large or slow'" runs the rest.
test: setup
	$(BIN)/pytest -n auto -m 'not (large or slow)' $(ARGS)

# The official TOSA suite. It resumes where it stopped; ARGS=--help lists its options.
conformance: setup
	$(BIN)/python -m tests.conformance $(ARGS)

# ONNX's official node tests. tosa-tools holds the usual environment to an older onnx.
onnx-suite: $(NEWEST)/.done
	$(NEWEST)/bin/python -m tests.onnx.node_suite $(or $(ARGS),--least 1789)

# 1,000 seeded ONNX graphs against ONNX Runtime, each at several shapes. ARGS=--help lists its options.
onnx-graphs: setup
	$(BIN)/python -m tests.onnx.random_graphs $(ARGS)

# Published models against ONNX Runtime. They are downloaded from Hugging Face.
models: $(NEWEST)/.done $(MODELS)/.done $(ZOO)/.done
	$(NEWEST)/bin/pytest -s $(wildcard tests/models/test_*.py) $(ARGS)

# 100,000 seeded mutations. ARGS="--atheris 600" follows coverage for ten minutes a format instead.
fuzz: $(NEWEST)/.done
	$(NEWEST)/bin/pip install --quiet atheris
	set -e; for kind in tosa onnx; do $(NEWEST)/bin/python -m tests.fuzz $$kind $(ARGS); done

soak: $(NEWEST)/.done
	$(NEWEST)/bin/pip install --quiet 'ray[data]'
	$(NEWEST)/bin/pytest -s tests/service/test_long_runs.py $(ARGS)

lint: $(VENV)/.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: setup $(if $(filter shapes,$(ARGS)),,$(PEERS)/.done)
bench: $(if $(filter matmul operators cuda shapes,$(ARGS)),,$(NETWORKS)/.done)
bench: $(if $(filter matmul operators cuda networks attention replay,$(ARGS)),,$(ZOO)/.done .tools/drivers/ready)
	$(BIN)/python -m benchmarks --peers-python $(PEERS)/bin/python $(ARGS)

shaders: $(GLSLANG)
	$(PYTHON) scripts/build_shaders.py $(GLSLANG)

setup: system $(VENV)/.done

system:
	@sh scripts/install_system_packages.sh $(PYTHON)

# A second lavapipe and a newer validation layer. `scripts/mesa26.sh COMMAND` runs a command on them.
mesa26: $(MESA26)/.done

$(VENV)/.done: pyproject.toml | system
	@echo "Installing vkaccel and its development tools into $(VENV)"
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

$(NEWEST)/.done: pyproject.toml | system
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --editable '.[test]' onnx==1.24.0 huggingface_hub 'tokenizers>=1'
	@touch $@

$(MODELS)/.done:
	@echo "Exporting three models with PyTorch into $(MODELS)"
	$(PYTHON) -m venv $(MODELS)/exporter
	$(MODELS)/exporter/bin/pip install --quiet torch==2.13.0 transformers onnx onnxscript
	$(MODELS)/exporter/bin/python examples/export_models.py $(MODELS)
	rm -rf $(MODELS)/exporter
	@touch $@

$(ZOO)/.done:
	@echo "Fetching and exporting three published models into $(ZOO)"
	$(PYTHON) -m venv $(ZOO)/exporter
	$(ZOO)/exporter/bin/pip install --quiet torch==2.13.0 optimum-onnx==0.1.0 onnxruntime onnxscript
	PYTHONPATH=../shared/models $(ZOO)/exporter/bin/python -Bc \
		'from make_zoo import *; gather(Path("$(ZOO)"), minilm, smollm2, rapidocr)'
	rm -rf $(ZOO)/exporter
	@touch $@

.tools/drivers/ready:
	../shared/drivers/fetch.sh .tools/drivers

# pnnx asks for PyTorch, which its converter binary does not need.
$(PEERS)/.done: benchmarks/requirements.txt
	@echo "Installing the peer runtimes into $(PEERS)"
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	$(PEERS)/bin/pip install --quiet --no-deps pnnx==20261020
	@touch $@

# Each network as TOSA, and as ONNX for the peers. ExecuTorch takes some gigabytes, and is removed afterwards.
$(NETWORKS)/.done: | $(PEERS)/.done
	@echo "Exporting the benchmark networks into $(NETWORKS)"
	$(PYTHON) -m venv $(NETWORKS)/exporter
	$(NETWORKS)/exporter/bin/pip install --quiet torch==2.13.0 executorch==1.5.1 tosa-tools==2026.5.0 ml_dtypes==0.5.1 transformers
	set -e; for name in resnet18 minilm; do \
		$(NETWORKS)/exporter/bin/python ../shared/models/export_tosa.py $$name $(NETWORKS)/$$name; done
	rm -rf $(NETWORKS)/exporter
	$(PEERS)/bin/python ../shared/peers/make_models.py --out $(NETWORKS) resnet18 minilm attention
	cp "$$($(PEERS)/bin/hf download --quiet Xenova/all-MiniLM-L6-v2 onnx/model.onnx)" $(NETWORKS)/minilm_downloaded.onnx
	set -e; for name in face_detection hand_landmark; do \
		$(PEERS)/bin/python -m benchmarks.to_onnx ../shared/models/$$name $(NETWORKS)/$$name.onnx; done
	@touch $@

.tools/glslang-%/bin/glslang:
	@sh scripts/install_from_conda_forge.sh .tools/glslang-$* glslang=$*

$(MESA26)/.done:
	@sh scripts/install_from_conda_forge.sh $(MESA26) mesa-lavapipe=26.2 vulkan-validation-layers=1.4
	sed -i 's|"libVkLayer_khronos|"../../../lib/libVkLayer_khronos|' $(MESA26)/share/vulkan/explicit_layer.d/*.json
	@touch $@
