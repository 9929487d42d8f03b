PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint install-check gpu-check benchmarks

run: .venv/.run
	$(BIN)/accelerate launch train_depth.py

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install-check: .venv/.dev
	$(BIN)/python -m benchmarks.install

gpu-check: .venv/.dev
	$(BIN)/python -m benchmarks.gpu_check

benchmarks: .venv/.dev
	$(BIN)/python -m benchmarks.save_stall
	$(BIN)/python -m benchmarks.kills
	$(BIN)/python -m benchmarks.big_data
	$(BIN)/python -m benchmarks.speed

.venv/.run: requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	touch $@

.venv/.dev: requirements-dev.txt .venv/.run
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@
