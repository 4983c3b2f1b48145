# Each target sets up what it needs in .venv, given Python 3.11 or later, Rust and a C compiler.
PYTHON ?= python3
BIN := .venv/bin
RUST := Cargo.toml Cargo.lock $(shell find rust/core rust/runtime rust/bindings -name '*.rs' -o -name Cargo.toml)

.PHONY: demo test lint bench dist

demo: .venv/base.stamp
	$(BIN)/python examples/demo.py

test: .venv/dev.stamp
	cargo test --locked --quiet -p tunebook-core -p tunebook-runtime
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest tunebook._core
	$(BIN)/lint-imports
	cargo fmt --all --check
	PYO3_PYTHON=$(abspath $(BIN)/python) cargo clippy --locked --all-targets -- -D warnings

# Needs an idle machine and an hour. benches/run.py says what the folder DATA holds.
bench: .venv/bench.stamp
	$(BIN)/python benches/run.py $(DATA)

dist: .venv/dev.stamp
	rm -rf dist
	$(BIN)/maturin build --release --locked --sdist --out dist
	for package in dist/*; do PYTHON=$(PYTHON) .ci/try-package $$package || exit; done
	OLDEST=1 PYTHON=$(PYTHON) .ci/try-package dist/*.whl

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base.stamp: pyproject.toml $(RUST) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/%.stamp: pyproject.toml $(RUST) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[all,$*]'
	touch $@
