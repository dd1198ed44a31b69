# Every target sets up what it needs in .venv, from Python 3.11 or later alone.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
# Three workers keep two cores busy, since many tests wait for a server or a disk.
PYTEST := $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
# Tests start hundreds of processes, and each would compile every module anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run denoise test test-slow test-workers lint check-wheel check-versions benchmark lock
.NOTPARALLEL:

# Serve the bundles in models/, with Silero VAD among them. Options go in ARGS: make run ARGS="--port 9000"
run: $(VENV)/.opencl
	$(BIN)/qlstm serve --demo $(ARGS)

# Remove the noise from the sample, or from your recording: make denoise IN=noisy.wav OUT=clean.wav.
IN = service/qlstm/api/console/sample.wav
OUT = clean.wav
denoise: models/dtln.safetensors | $(VENV)/.opencl
	$(BIN)/qlstm run $< "$(IN)" -o "$(OUT)"

# ARGS go to `qlstm pull`.
models/dtln.safetensors: | $(VENV)/.opencl
	@$(BIN)/qlstm pull dtln -o models $(ARGS) || { echo 'With make, that is: make denoise ARGS="--from FOLDER"' >&2; exit 1; }

# Leaves the slow tests to test-slow, unless ARGS chooses tests by a path, -m or -k.
test: $(VENV)/.dev $(VENV)/.opencl
	$(PYTEST) --quick $(ARGS)

test-slow: $(VENV)/.dev $(VENV)/.opencl
	$(PYTEST) -m slow $(ARGS)

# A CPU device gets one worker by default. With two, sockets, sessions and the store are in different processes.
WORKER_TESTS := \
	$(patsubst %,tests/api/test_%.py,access audio http owned_sessions stream stream_callers tls tokens v2) \
	$(patsubst %,tests/client/test_%.py,client client_replay) \
	$(patsubst %,tests/system/test_%.py,durability operations overload readiness stopping)
test-workers: $(VENV)/.dev $(VENV)/.opencl
	QLSTM_WORKERS=2 $(PYTEST) -m "not slow" $(WORKER_TESTS) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-wheel: $(VENV)/.run
	scripts/check-wheel.sh $(BIN)/python

# The lowest versions of the dependencies, and the newest Python, side by side.
check-versions: $(VENV)/.dev $(VENV)/.opencl
	printf '%s\n' lowest newest | xargs -n 1 -P 2 scripts/check-versions.sh $(BIN)/python

benchmark: $(VENV)/.opencl
	$(BIN)/python -m benchmarks.engine $(ARGS)

# Pin the dependencies of pyproject.toml. Versions stay as they are unless ARGS=--upgrade.
lock: | $(BIN)/uv
	$(COMPILE) $(ARGS) pyproject.toml --group build -o requirements/run.txt
	$(COMPILE) $(ARGS) pyproject.toml --group build --group dev -c requirements/run.txt -o requirements/dev.txt

$(BIN)/pip:
	@scripts/create-venv.sh $(PYTHON) $(VENV)

# Not the pinned one, since the pins may be what needs mending.
$(BIN)/uv: | $(BIN)/pip
	@$(PIP) install uv

$(VENV)/.run: pyproject.toml requirements/run.txt | $(BIN)/pip
	@echo "Installing qlstm and its packages in $(VENV). The first time takes about a minute."
	@$(PIP) install -r requirements/run.txt
	@PYTHONWARNINGS="ignore:Editable installation" $(PIP) install --no-deps --no-build-isolation --editable .
	@touch $@

$(VENV)/.dev: requirements/dev.txt | $(VENV)/.run
	@echo "Installing the tools of the tests in $(VENV)."
	@$(PIP) install -r requirements/dev.txt
	@touch $@

$(VENV)/.opencl: | $(VENV)/.run
	@scripts/set-up-opencl.sh $(BIN)/python
	@touch $@
