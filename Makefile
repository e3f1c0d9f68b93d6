PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: install demo test lint bench

install: $(READY)

demo: $(READY)
	$(BIN)/armory run configs/demo.json

test: $(READY)
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks

# Armory's tidecv brings the desktop build of OpenCV, which needs libGL and shares the folder
# `cv2` with the headless build. Installing the headless one again puts its files on top.
# Armory also imports cairosvg on start, which needs libcairo, though only to draw SVG shapes.
# Where that import fails, an empty module takes its place in this environment.
$(READY): setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev,huggingface]'
	$(BIN)/pip install --quiet --force-reinstall --no-deps opencv-python-headless
	$(BIN)/python -c 'import cairosvg' 2>/dev/null || { \
	  $(BIN)/pip uninstall --quiet --yes cairosvg && \
	  echo '"""libcairo is missing; install it and cairosvg to draw SVG shapes."""' \
	    > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/cairosvg.py"; }
	touch $@
