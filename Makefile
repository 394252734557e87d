# Each target sets up what it needs, in .venv. Choose the interpreter with `make PYTHON=...`.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: help setup demo test lint rtl bench figures clean

help:
	@echo 'make demo     from RTL to a corrupted training run; leaves build/demo/loss.png'
	@echo 'make test     lint, types and every test'
	@echo 'make rtl      verify the units and regenerate the bundled database'
	@echo 'make bench    speed against peers, and replay against exact mode (an hour)'
	@echo 'make figures  the figures and tables of docs/faults.md'
	@echo 'make setup    only install, with every extra'
	@echo 'make clean    delete build/'

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@sh tools/prerequisites.sh "$(PYTHON)"
	"$(PYTHON)" -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt -e ".[rtl,study,dev,bench]"
	@touch $@

demo: $(READY)
	$(BIN)/stuckat verify fma_bf16
	$(BIN)/stuckat extract fma_bf16 --remap --all --out build/demo/db
	$(BIN)/python examples/demo.py --db build/demo/db --out build/demo/loss.png

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Verilator's lint of every unit is among the tests.
test: lint
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

rtl: $(READY)
	$(BIN)/stuckat bundle build/rtl

# MRFI asks for torchvision, which it does not need here, and which must match torch's build.
bench: $(READY)
	$(BIN)/python -m pip install --disable-pip-version-check -q -c constraints.txt --no-deps mrfi
	status=0; for name in fault_simulation injection exact_mode replay_fidelity; do \
	  $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

figures: $(READY)
	$(BIN)/python tools/fault_figures.py

clean:
	rm -rf build
