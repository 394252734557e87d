# Each target sets up what it needs, in .venv. Choose the interpreter with `make PYTHON=...`.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: help setup demo test lint rtl bench figures study scorecard comparison clean

help:
	@echo 'make demo       from RTL to a study of corrupted runs; leaves build/demo/study/report.html'
	@echo 'make test       lint, types and every test'
	@echo 'make rtl        verify the units and regenerate the bundled database'
	@echo 'make bench      speed against peers, and replay against exact mode (an hour)'
	@echo 'make figures    the figures and tables of the docs (a quarter of an hour)'
	@echo 'make study      run the published training study again (an hour on two cores)'
	@echo 'make scorecard  run the detectors on the published faulty and clean runs again (half an hour)'
	@echo 'make comparison compare the methods of design search again (four hours on two cores)'
	@echo 'make setup      only install, with every extra'
	@echo 'make clean      delete build/'

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@sh tools/prerequisites.sh "$(PYTHON)"
	"$(PYTHON)" -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt -e ".[rtl,study,dse,docs,dev,bench]"
	@touch $@

demo: $(READY)
	rm -rf build/demo
	$(BIN)/stuckat verify fma_bf16
	$(BIN)/stuckat extract fma_bf16 --remap --all --out build/demo/db
	$(BIN)/stuckat study run examples/demo.toml --db build/demo/db --out build/demo/study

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
# glibc would otherwise hand memory back in some passes and not in others, which moves a ratio by
# several percent.
bench: export MALLOC_TRIM_THRESHOLD_ = 4000000000
bench: export MALLOC_MMAP_THRESHOLD_ = 1000000000
bench: $(READY)
	$(BIN)/python -m pip install --disable-pip-version-check -q -c constraints.txt --no-deps mrfi
	status=0; for name in fault_simulation injection exact_mode detectors study_scale design_space replay_fidelity; do \
	  $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

figures: $(READY)
	$(BIN)/python tools/fault_figures.py
	for name in study scorecard dse statistics screening; do $(BIN)/python tools/$${name}_tables.py || exit; done

study: $(READY)
	$(BIN)/stuckat study run examples/published/study.toml --out build/published
	cp build/published/runs.csv examples/published/runs.csv
	$(BIN)/python tools/study_tables.py
	$(BIN)/python tools/dse_tables.py

scorecard: $(READY)
	$(BIN)/stuckat study run examples/published/scorecard.toml --out build/scorecard
	for name in runs detections coverage; do cp build/scorecard/$$name.csv examples/published/scorecard/ || exit; done
	$(BIN)/python tools/scorecard_tables.py
	$(BIN)/python tools/dse_tables.py

comparison: $(READY)
	$(BIN)/python tools/comparison_tables.py

clean:
	rm -rf build
