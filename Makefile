PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# PyTorch and TensorFlow take 8 GB, and slow every import of TVM, so they live apart.
EXTRAS := build/extras
# Many tests wait on other processes, so even two cores keep four busy.
PYTEST := $(BIN)/pytest --numprocesses 4 --dist worksteal
# For jobs that leave a core idle, such as the linters and the installers.
SIDE_BY_SIDE := $(MAKE) --no-print-directory --jobs 2
CHECK := PYTHONPATH=tests:benchmarks $(BIN)/python
OTHER_CHECKS := check-extras check-examples check-models fuzz-wire fuzz-runner check-kernels check-services

.PHONY: demo test quick pytest lint system-packages bench checks $(OTHER_CHECKS)

demo: $(READY)
	$(BIN)/python benchmarks/models.py build/demo convnet
	$(BIN)/tunefleet tune build/demo/convnet.onnx -o build/demo/out --budget 1m
	$(BIN)/tunefleet run build/demo/out

test:
	$(SIDE_BY_SIDE) lint pytest ONLY="not long"

quick:
	$(SIDE_BY_SIDE) lint pytest ONLY="not slow"

pytest: $(READY) system-packages
	$(PYTEST) -m "$(ONLY)"

system-packages:
	$(PYTHON) tests/support/system_packages.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/mkdocs build --strict

bench: $(READY) system-packages
	$(BIN)/python benchmarks/end_to_end.py
	$(BIN)/python benchmarks/sizes.py
	$(BIN)/python benchmarks/encoder_decoders.py
	$(MAKE) --no-print-directory build/applications/.ready
	$(BIN)/python benchmarks/applications.py --python build/applications/bin/python
	$(BIN)/python -m pip install --quiet --no-deps openvino ncnn pnnx
	$(BIN)/python benchmarks/narrow.py
	$(BIN)/python benchmarks/architectures.py
	$(BIN)/python benchmarks/as_avx2.py benchmarks/architectures.py
	$(BIN)/python benchmarks/as_avx2.py benchmarks/sizes.py --budget 75s sentences
	$(BIN)/python benchmarks/arm_loops.py
	$(MAKE) --no-print-directory $(EXTRAS)/.ready
	$(EXTRAS)/bin/python benchmarks/shipping.py
	$(EXTRAS)/bin/python -m pip install --quiet transformers onnxruntime-genai gguf llama-cpp-python
	$(EXTRAS)/bin/python benchmarks/language_models.py
	$(BIN)/python benchmarks/gpu.py
	micromamba create --yes --quiet --prefix $(CURDIR)/build/cuda -c conda-forge cuda-nvdisasm=12.2
	PATH=$$PATH:build/cuda/bin $(BIN)/python benchmarks/sass.py
	$(BIN)/python benchmarks/vta.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/logs.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/long_history.py
	$(BIN)/python benchmarks/fleet.py
	$(BIN)/python benchmarks/metaschedule.py
	$(BIN)/python benchmarks/ssh.py
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/chaos.py

# The first two are timed, and the next three fill the cores, so each of those runs alone.
checks: $(READY) system-packages
	$(CHECK) checks/real_models.py
	$(CHECK) checks/limits.py
	$(PYTEST) -m long
	$(CHECK) checks/operator_sweep.py
	$(CHECK) checks/onnx_suite.py operators
	$(BIN)/python -m pip install --quiet atheris
	$(SIDE_BY_SIDE) --output-sync=line $(OTHER_CHECKS)

check-extras: $(EXTRAS)/.ready
	$(EXTRAS)/bin/pytest tests/tuner/test_frameworks.py
	$(EXTRAS)/bin/python -m pip install --quiet intel-opencl-rt intel-cmplr-lib-rt
	$(CHECK) checks/gpu_networks.py

check-examples: build/smollm2 build/whisper
	$(BIN)/python examples/sentence_embeddings.py build/embeddings | grep 'cat sleeps.*kitten'
	echo 'What is the capital of France?' | $(BIN)/python examples/chat.py build/smollm2 build/chat | grep Paris
	espeak-ng -w build/speech.wav 'The water stopped at the garden gate.'
	$(BIN)/python examples/transcribe.py build/whisper build/transcriber build/speech.wav | grep water

fuzz-wire fuzz-runner: fuzz-%:
	$(BIN)/python checks/fuzz.py $*

check-models:
	$(CHECK) checks/onnx_suite.py models
	$(CHECK) checks/varying_sizes.py
	$(CHECK) checks/varying_sizes.py --backend opencl --models 0
	$(CHECK) checks/large_model.py

check-kernels:
	$(CHECK) checks/planted_faults.py
	$(CHECK) checks/oclgrind.py

check-services:
	$(BIN)/pytest tests/device/test_emulated.py --static-runners
	prlimit --data=2000000000 $(BIN)/pytest tests/fleet/test_admission.py tests/fleet/test_page.py -k "not follows_the_fleet"

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# On all cores, unlike pip. Where Python may not write bytecode, every process would compile
	@# its own. Some packages ship files that do not compile, and are never imported.
	-$(BIN)/python -m compileall -qq -j 0 -x '/(tests|rllib)/' src $(VENV)/lib
	touch $@

# They run without tunefleet in their environment, as a user's might.
build/applications/.ready: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $$(grep -o '^onnxruntime==[0-9.]*' constraints.txt) \
		rapidocr==3.10.0 fastembed==0.10.0 magika==1.0.3 faster-whisper==1.2.1
	touch $@

# Optimum needs versions of its own.
build/optimum/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'optimum-onnx[onnxruntime]' accelerate
	touch $@

build/smollm2: build/optimum/.ready
	build/optimum/bin/optimum-cli export onnx --model HuggingFaceTB/SmolLM2-135M-Instruct $@

build/whisper: build/optimum/.ready
	build/optimum/bin/optimum-cli export onnx --model openai/whisper-tiny $@

$(EXTRAS)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(EXTRAS)
	$(EXTRAS)/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,tflite,torch]' torchvision
	touch $@
