PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test test-parts test-swarms test-slow slow-parts slow-swarms test-xla bench simulate soak offenders leaks corpus finetune defaults gpu lint lock

install: $(VENV)/installed

$(VENV)/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Potluck needs Python 3.11 or newer: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	@touch $@

# Each demo starts afresh; `potluck local` itself resumes.
demo: install
	rm -rf outputs/demo
	$(BIN)/potluck local configs/tiny-lm.yaml --peers 3 --output_dir outputs/demo

RECIPE_DEMOS := demo-codeparrot demo-compression demo-glen
.PHONY: $(RECIPE_DEMOS)
$(RECIPE_DEMOS): demo-%: install
	rm -rf outputs/$@ && mkdir -p outputs/$@
	cd outputs/$@ && PATH="$(abspath $(BIN)):$$PATH" "$(CURDIR)/benchmarks/recipes/$*.sh" $(FLAGS)

# The tests that train at most one peer use the time that the swarms spend waiting.
test: install
	$(MAKE) --jobs 2 --keep-going --no-print-directory test-parts test-swarms

test-parts: install
	OMP_NUM_THREADS=1 nice -n 19 $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m 'not swarm and not slow'

test-swarms: install
	$(BIN)/pytest -m 'swarm and not slow'

test-slow: install
	$(MAKE) --jobs 2 --keep-going --no-print-directory slow-parts slow-swarms

slow-parts: install
	nice -n 19 $(BIN)/pytest --quiet -m 'slow and not swarm'

slow-swarms: install
	$(BIN)/pytest -m 'slow and swarm'

test-xla:
	$(PYTHON) -m venv build/xla
	build/xla/bin/pip install --quiet --editable '.[tpu]' pytest hypothesis
	build/xla/bin/pytest -m xla

BASELINES := build/torchft/installed build/flower/installed
$(BASELINES): build/%/installed: benchmarks/speed/requirements-%.txt requirements.txt
	$(PYTHON) -m venv --clear build/$*
	build/$*/bin/pip install --quiet --requirement $< $$(grep -E '^(torch|transformers|numpy)==' requirements.txt)
	@touch $@

bench: install $(BASELINES)
	$(BIN)/pip install --quiet --editable '.[bench]'
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/speed/bench.py $(ONLY)

simulate: install
	POTLUCK_TEST_HISTORIES=25 $(BIN)/pytest --numprocesses 2 tests/simulation

soak: install
	$(BIN)/python benchmarks/soak.py $(MINUTES)

finetune: install
	POTLUCK_TEST_TIMEOUT=3600 $(BIN)/python benchmarks/finetune.py $(if $(CORPUS),"$(CORPUS)")

defaults: install
	POTLUCK_TEST_TIMEOUT=3600 $(BIN)/python benchmarks/defaults.py $(ONLY)

GPU_TESTS = $(BIN)/python -m pytest --quiet
# With BIN=, in an environment that is ready, such as one with another torch.
gpu: $(if $(filter command line,$(origin BIN)),,install)
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("this needs a GPU, and torch finds none")'
	$(if $(ONLY),,$(GPU_TESTS) -m 'gpu and not whole_gpu' --numprocesses 6 && $(GPU_TESTS) -m whole_gpu)
	POTLUCK_TEST_TIMEOUT=300 $(BIN)/python benchmarks/gpu.py $(ONLY)

offenders leaks corpus: install
	$(BIN)/python benchmarks/$@.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rewrites requirements.txt from the ranges in pyproject.toml.
lock:
	rm -rf build/lock && $(PYTHON) -m venv build/lock
	build/lock/bin/pip install --quiet torch==2.13.0 --editable '.[dev]'
	build/lock/bin/pip freeze --exclude-editable | sed -E 's/\+[a-z0-9]+$$//' | grep -viE '^(nvidia|cuda|triton)' > requirements.txt
