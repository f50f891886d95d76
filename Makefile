# Each target builds the environment that it needs. Nothing is installed outside this folder.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test,lint
BIN := $(abspath $(VENV))/bin
QUICK := tests/net tests/editing/test_editor.py tests/placement/test_place.py tests/graph tests/data \
	tests/export/test_exporter.py tests/autodiff/test_models.py tests/runtime/test_executor.py \
	tests/training/test_steps.py tests/training/test_optimizers.py tests/cli/test_flags.py \
	tests/test_public_names.py tests/test_structure.py
# NVIDIA's libraries get an environment of their own, since they would hide the stand-ins of the usual tests.
DEVICE ?= cuda
GPU_VENV := $(if $(filter cuda%,$(DEVICE)),.venv-gpu,$(VENV))
BENCH_VENV := $(if $(filter gpu,$(ONLY)),$(GPU_VENV),$(VENV))
JOBS ?= 4

.PHONY: demo quick test test-gpu gpu lint reference bench slurm soak installs caffe2 runtimes torch pretrained constraints

demo: $(VENV)/installed
	$(BIN)/devplace convert sample_nets/digits -o build/digits.onnx --verify

# For each change: ruff, and the tests that need neither ranks, devices, real Caffe2 nor a long run.
quick: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/pytest -q -n auto --dist loadfile $(QUICK)

test: $(VENV)/installed
	$(BIN)/pytest -n auto --dist loadfile

# On a real device. EVERY=20 takes each twentieth case of an operator, and TESTS is given to pytest's -k.
test-gpu: $(GPU_VENV)/installed
	DEVPLACE_TEST_DEVICE=$(DEVICE) DEVPLACE_TEST_EVERY=$(EVERY) \
		$(GPU_VENV)/bin/pytest -q -n $(JOBS) --dist worksteal tests/gpu -k "$(TESTS)"

# Downloads all that `test-gpu` and `bench ONLY=gpu` need, so that they need no network.
gpu: $(GPU_VENV)/installed .venv-torch/installed

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/installed
	$(BIN)/python -m tools.public_api

# For example: make bench NETS=path/to/public/nets ONLY="conversion training"
bench: $(BENCH_VENV)/installed
	DEVPLACE_BENCH_DEVICE=$(DEVICE) \
		$(BENCH_VENV)/bin/python -m benchmarks $(if $(NETS),--nets $(NETS)) $(if $(REPEATS),--repeats $(REPEATS)) $(ONLY)

# Needs root and Debian's Slurm: see tools/slurm.py.
slurm: $(VENV)/installed
	$(BIN)/python -m tools.under_slurm

# 200 seeded faults over every strategy; about 20 minutes. Needs Linux.
soak: $(VENV)/installed
	$(BIN)/python -m tools.soak --faults 200

# Installs from a wheel and from git, with and without a C compiler, then converts and trains.
installs: $(VENV)/installed
	$(BIN)/python -m tools.check_installs

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

SOURCES := pyproject.toml constraints.txt $(wildcard setup.py devplace/kernels/native/*.[ch])
$(VENV)/installed: $(SOURCES) | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt \
		--reinstall-package devplace --editable '.[$(EXTRAS)]'
	touch $@

ifneq ($(VENV),.venv-gpu)
.venv-gpu/installed: $(SOURCES)
	$(MAKE) VENV=.venv-gpu EXTRAS=test,cuda $@
endif

# Real Caffe2, the reference for tools, some tests and benchmarks. It needs Python 3.8.
CAFFE2_BASE ?= 3.8
caffe2: .venv-caffe2/installed
.venv-caffe2/installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(CAFFE2_BASE) .venv-caffe2
	$(BIN)/uv pip install --quiet --python .venv-caffe2/bin/python \
		torch==1.10.2 'protobuf<3.21' 'numpy<1.20' future six onnx==1.8.1
	touch $@

# The other runtimes that exports are checked on. OpenVINO's only other dependency is its telemetry.
runtimes: .venv-old-ort/installed $(VENV)/installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --no-deps \
		openvino opencv-python-headless
.venv-old-ort/installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-old-ort
	$(BIN)/uv pip install --quiet --python .venv-old-ort/bin/python onnxruntime==1.16.3 'numpy<2'
	touch $@

# PyTorch, the peer of the training benchmarks.
torch: .venv-torch/installed
.venv-torch/installed:
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/python -m pip install --quiet torch==2.13.0 numpy onnx onnxscript pillow transformers
	touch $@

# Fine-tunes pretrained models from Hugging Face beside PyTorch. It downloads about 1 GB.
pretrained: $(VENV)/installed .venv-torch/installed
	$(BIN)/uv pip install --quiet --python .venv-torch/bin/python datasets
	set -e; for script in tools/pretrained/*.py; do .venv-torch/bin/python $$script; done

constraints: | $(BIN)/uv
	echo uv | $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate --upgrade \
		--extra test --extra lint --extra webgpu --extra opencv --extra openvino pyproject.toml - --output-file constraints.txt
