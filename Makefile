PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/ready

.PHONY: install demo test test-thorough lint gate bench lock

install: $(READY)

demo: $(READY)
	$(BIN)/armory-clamp run scenarios/demo.json -o build/demo

# glibc keeps freed memory, or each test would fault its pages in again.
test: $(READY)
	OMP_NUM_THREADS=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=16000000000 \
	  $(BIN)/pytest --numprocesses 2 --dist worksteal

test-thorough: $(READY)
	$(BIN)/pytest -m thorough

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

gate: $(READY)
	rm -rf build/gate
	$(BIN)/armory run scenarios/regression.json --output-dir "$(CURDIR)/build/gate"
	$(BIN)/armory-clamp check build/gate baselines/regression.json $(CHECK)

# Pins what the tests ran with. The desktop OpenCV is left out for the reason below.
lock: $(READY)
	$(BIN)/pip freeze --all --exclude-editable | grep == > .venv/installed.txt
	$(BIN)/uv pip compile --quiet setup.cfg --extra huggingface --extra ray \
	  --constraint .venv/installed.txt \
	  --no-emit-package opencv-python --no-header --no-annotate > docker/requirements.lock

bench: $(READY)
	$(BIN)/python -m benchmarks

# Armory's tidecv brings the desktop build of OpenCV, which needs libGL and shares the folder
# `cv2` with the headless build. Installing the headless one again puts its files on top.
# Armory also imports cairosvg on start, which needs libcairo, though only to draw SVG shapes.
# Where that import fails, an empty module takes its place in this environment.
# The tests compare with Armory 0.14.1, the last that loads the paper's release.
$(READY): setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev,huggingface,ray,ultralytics]'
	$(BIN)/pip install --quiet --force-reinstall --no-deps opencv-python-headless
	$(BIN)/python -c 'import cairosvg' 2>/dev/null || { \
	  $(BIN)/pip uninstall --quiet --yes cairosvg && \
	  echo '"""libcairo is missing; install it and cairosvg to draw SVG shapes."""' \
	    > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/cairosvg.py"; }
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/armory-0.14.1 \
	  armory-testbed==0.14.1
	touch $@
