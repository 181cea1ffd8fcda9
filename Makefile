# make train                          the demo, on generated scenes
# make train DATA=path/to/dataset     your own data; also takes GIN=gin/full.gin and ARGS="..."
# make test
# make lint
#
# Each installs what it needs into .venv the first time. PYTHON=python3.12 picks the interpreter.

PYTHON ?= python3
GIN = gin/lsc.gin
DATA =
ARGS =

BIN = .venv/bin
STAMP = .venv/.installed
GPU = $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo gpu)
TFDS = $(if $(filter tfds:%,$(DATA)),tfds)

.PHONY: train test lint

train: $(STAMP) $(addprefix $(STAMP)-,$(GPU) $(TFDS))
	$(BIN)/ctx-tf train $(addprefix --gin_file=,$(GIN)) $(if $(DATA),--data="$(DATA)") $(ARGS)

test: $(STAMP)-dev $(STAMP)-tfds $(STAMP)-video
	$(BIN)/pytest $(ARGS)

lint: $(STAMP)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit("ctx_tf needs Python 3.11 to 3.13. Name one, as in: make train PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

$(STAMP): setup.cfg constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

$(STAMP)-%: $(STAMP)
	$(BIN)/pip install -c constraints.txt -e '.[$*]'
	touch $@

# Two pips must not write to .venv at once.
.NOTPARALLEL:
