# make train                          the demo, on generated scenes
# make train DATA=path/to/dataset     your own data; also takes GIN=gin/full.gin and ARGS="..."
# make test                           the quick tests. test-all adds the slow ones
# make lint
# make docs                           the API reference, in build/api
#
# Each installs what it needs into .venv the first time. PYTHON=... names the interpreter.

VERSION = $(shell cat .python-version)
PYTHON ?= python$(VERSION)
GIN = gin/lsc.gin
DATA =
ARGS =

DOCUMENTED = ctx_tf.api ctx_tf.inference.predictor ctx_tf.inference.result ctx_tf.inference.linking \
	ctx_tf.layers ctx_tf.models ctx_tf.training ctx_tf.hardware \
	ctx_tf.data.attachments ctx_tf.data.synthetic.scenes ctx_tf.structures ctx_tf.evaluation

BIN = .venv/bin
STAMP = .venv/.installed
GPU = $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo gpu)
TFDS = $(if $(filter tfds:%,$(DATA)),tfds)

.PHONY: train test test-all lint docs

train: $(STAMP) $(addprefix $(STAMP)-,$(GPU) $(TFDS))
	$(BIN)/ctx-tf train $(addprefix --gin_file=,$(GIN)) $(if $(DATA),--data="$(DATA)") $(ARGS)

test: MARKS = not slow
test test-all: $(STAMP)-dev $(STAMP)-tfds $(STAMP)-video
	$(BIN)/pytest -m "$(MARKS)" $(ARGS)

lint: $(STAMP)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(STAMP)-dev
	$(BIN)/pdoc --docformat google --no-show-source --output-directory build/api $(DOCUMENTED)

$(BIN)/python$(VERSION):
	@$(PYTHON) -V | grep -qF ' $(VERSION).' || { echo 'ctx_tf needs Python $(VERSION). Install it, or name it with PYTHON=.' >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

$(STAMP): setup.cfg constraints.txt | $(BIN)/python$(VERSION)
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

$(STAMP)-%: $(STAMP)
	$(BIN)/pip install -c constraints.txt -e '.[$*]'
	touch $@

# Two pips must not write to .venv at once.
.NOTPARALLEL:
