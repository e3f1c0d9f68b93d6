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
$(READY): setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --force-reinstall --no-deps opencv-python-headless
	touch $@
