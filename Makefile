# Each target sets up what it needs in .venv, given Python 3.11 or later, Rust and a C compiler.
PYTHON ?= python3
BIN := .venv/bin
RUST := Cargo.toml Cargo.lock $(shell find rust/core rust/runtime rust/bindings -name '*.rs' -o -name Cargo.toml)

NO_ZOO := "Skipped: set ZOO to a folder that benches/zoo.py has filled."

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

# Needs an idle machine and about three hours. A benchmark that lacks its outside data is skipped.
bench: .venv/bench.stamp
	$(BIN)/python benches/kernel_speed.py
	$(if $(RELEASE),$(BIN)/python benches/trial_rate.py $(RELEASE),@echo Skipped: set RELEASE to a folder with an earlier tunebook.)
	$(if $(ZOO),$(BIN)/python benches/zoo_speed.py $(ZOO) --one-thread,@echo $(NO_ZOO))
	$(if $(ZOO),$(BIN)/python benches/zoo_table.py)
	$(if $(ZOO),$(BIN)/python benches/quantised_error.py $(ZOO))
	$(if $(ZOO),$(BIN)/python benches/max_error.py $(ZOO))
	$(if $(ZOO),$(BIN)/python benches/ranges.py $(ZOO),@echo $(NO_ZOO))
	$(BIN)/python benches/serving.py
	$(BIN)/python benches/compile_memory.py
	$(BIN)/python benches/tuner_regret.py
	$(BIN)/python benches/tuner_live.py train round time
	$(BIN)/python benches/tuner_live.py race
	$(BIN)/python benches/own_kernels.py --time 20
	$(if $(ZOO),for name in zoo_tuned cold_weights scheduling warm_starts; do \
		$(BIN)/python benches/$$name.py $(ZOO) || exit; done,@echo $(NO_ZOO))
	$(BIN)/python benches/sharing.py
	$(BIN)/python benches/fleet.py
	$(BIN)/python benches/soak.py
	$(BIN)/python benches/large_database.py
	for part in 'distill ansor' 'distill autotvm' 'memory ansor' 'memory autotvm' \
		metaschedule query startup report; do \
		$(BIN)/python benches/logs.py $$part || exit; \
	done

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
