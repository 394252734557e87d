# Each target sets up what it needs, in .venv. Choose the interpreter with `make PYTHON=...`.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal
BENCHMARKS := fault_simulation clocked_designs confirmation exact_language_model exact_mode \
  exact_gates attention_memory storage_faults injection event_log detectors detector_peers \
  log_scan study_scale design_space replay_fidelity safety_intervals atpg cpu_program \
  waveform_memory clock_gates fault_models exact_fault_models detector_costs

.PHONY: help setup demo test test-all lint docs rtl prove bench gpu-check figures study scorecard fault-models comparison clean

help:
	@echo 'make demo        go from RTL to a study of faulty runs, and write two web pages about it'
	@echo 'make test        run the linters and the quick tests'
	@echo 'make test-all    do that, and then run the slow tests'
	@echo 'make docs        build the manual as a site, in build/docs'
	@echo 'make rtl         verify the built-in units, and regenerate the bundled database'
	@echo 'make prove       find a test for each bundled fault, or prove that it has none (half an hour on two cores)'
	@echo 'make bench       measure speed against other tools, and replay against exact mode (two hours)'
	@echo 'make gpu-check   run the CUDA tests and measure costs on a GPU, with the Python that is there'
	@echo 'make figures     update the pictures and tables of the manual (an hour)'
	@echo 'make study       run the published training study again (an hour on two cores)'
	@echo 'make scorecard   score the detectors on the published runs again (40 minutes on two cores)'
	@echo 'make fault-models  compare the fault models, and the detectors as a duty falls (an hour of CPU)'
	@echo 'make comparison  compare the methods of design search again (four hours on two cores)'
	@echo 'make setup       only install stuckat into .venv, with every extra'
	@echo 'make clean       delete build/'

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@sh tools/prerequisites.sh "$(PYTHON)"
	"$(PYTHON)" -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt -e ".[rtl,study,dse,docs,dev,bench]"
	@touch $@

# The tests need torchao, and transformers imports it whenever it is installed. Without these two
# settings, it would print warnings that look like errors.
demo docs: export TORCHAO_FORCE_SKIP_LOADING_SO_FILES = 1
demo docs: export TORCH_LOGS = -torch.utils._pytree

demo: $(READY)
	rm -rf build/demo
	$(BIN)/stuckat verify fma_bf16
	$(BIN)/stuckat extract fma_bf16 --remap --all --out build/demo/db
	$(BIN)/stuckat db report --db build/demo/db --out build/demo/signatures.html
	$(BIN)/stuckat study run examples/demo.toml --db build/demo/db --out build/demo/study
	@echo
	@echo 'The demo wrote two pages. Open them in a browser:'
	@echo '  build/demo/signatures.html    shows what each fault does to the results of the unit'
	@echo '  build/demo/study/report.html  shows what some of those faults did to a training run'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports --no-logo

# The quick tests include Verilator's lint of every unit.
test: lint
	$(PYTEST) -m "not slow"

test-all: test
	$(PYTEST) -m slow

# -W makes every warning an error, and a broken link is a warning. -E reads every page again, so
# that a link is checked even if only its target has changed.
docs: $(READY)
	$(BIN)/sphinx-build -q -W -E docs build/docs
	@echo 'The manual is at build/docs/index.html'

rtl: $(READY)
	$(BIN)/stuckat bundle build/rtl $(addprefix --fault-model ,$(MODELS))

prove: $(READY)
	$(BIN)/stuckat bundle build/prove $(addprefix --fault-model ,$(MODELS)) --prove $(UNITS)

# The two MALLOC settings stop glibc from returning memory to the system in some timed passes and
# not in others, which would move a ratio by several percent. MRFI is installed without its
# dependencies, because it asks for torchvision, which we do not need.
bench: export MALLOC_TRIM_THRESHOLD_ = 4000000000
bench: export MALLOC_MMAP_THRESHOLD_ = 1000000000
bench: $(READY)
	$(BIN)/python -m pip install --disable-pip-version-check -q -c constraints.txt --no-deps mrfi
	status=0; for name in $(BENCHMARKS); do \
	  $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

# A machine with a GPU has its own build of torch and may have no network, so nothing is set up.
gpu-check:
	@"$(PYTHON)" tools/gpu_check.py

figures: $(READY)
	$(BIN)/python tools/fault_figures.py
	$(BIN)/python tools/concept_figure.py
	for name in study scorecard fault_model dse statistics screening; do $(BIN)/python tools/$${name}_tables.py || exit; done

study: $(READY)
	$(BIN)/stuckat study run examples/published/study.toml --out build/published
	cp build/published/runs.csv examples/published/runs.csv
	$(BIN)/python tools/study_tables.py
	$(BIN)/python tools/dse_tables.py

scorecard: $(READY)
	$(BIN)/stuckat study run examples/published/scorecard.toml --out build/scorecard
	for name in runs detections; do cp build/scorecard/$$name.csv examples/published/scorecard/ || exit; done
	$(BIN)/python tools/scorecard_tables.py

fault-models: $(READY)
	for name in marginal confirming other_models larger_batch; do \
	  $(BIN)/stuckat study run examples/published/fault_models/$$name.toml \
	    --out build/fault_models/$$name || exit; done
	$(BIN)/python tools/fault_model_tables.py build/fault_models

comparison: $(READY)
	$(BIN)/python tools/comparison_tables.py

clean:
	rm -rf build
