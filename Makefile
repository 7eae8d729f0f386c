PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# Many tests wait for real timeouts, so even two cores keep three busy.
IN_PARALLEL := --numprocesses 3 --dist worksteal

.PHONY: demo test quick lint bench checks

demo: $(READY)
	$(BIN)/python benchmarks/models.py build/demo convnet
	$(BIN)/tunefleet tune build/demo/convnet.onnx -o build/demo/out --budget 1m
	$(BIN)/tunefleet run build/demo/out

test: lint
	$(BIN)/pytest $(IN_PARALLEL)

quick: lint
	$(BIN)/pytest $(IN_PARALLEL) -m "not slow"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(READY)
	$(BIN)/python benchmarks/end_to_end.py
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/logs.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/long_history.py
	$(BIN)/python benchmarks/fleet.py
	$(BIN)/python benchmarks/metaschedule.py
	$(BIN)/python benchmarks/ssh.py
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/chaos.py

checks: $(READY)
	$(BIN)/python checks/onnx_suite.py operators
	$(BIN)/python checks/onnx_suite.py models
	$(BIN)/python checks/limits.py
	prlimit --data=2000000000 $(BIN)/pytest tests/fleet/test_admission.py tests/fleet/test_page.py -k "not follows_the_fleet"
	$(BIN)/python -m pip install --quiet atheris
	$(BIN)/python checks/fuzz.py wire
	$(BIN)/python checks/fuzz.py runner

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# Or, where Python may not write bytecode, every process would compile it again.
	$(BIN)/python -m compileall -q src
	touch $@
