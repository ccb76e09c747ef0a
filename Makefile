PYTHON ?= python3
TORCH ?= torch==2.13.0
ARM_TESTS ?= tests/kernels/every_kernel.py
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-arm lint docs wheel check benchmarks

demo: $(READY)
	$(BIN)/sparseframe optimize distilbert/distilbert-base-uncased-finetuned-sst-2-english --max-loss 1 --minutes 6 \
		--calibration examples/opinions.txt --evaluation examples/reviews.tsv --output out/distilbert
	$(BIN)/python examples/classify.py out/distilbert

test: $(READY)
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

test-arm: $(READY)
	OMP_WAIT_POLICY=passive TORCH='$(TORCH)' .ci/arm $(ARM_TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY)
	$(BIN)/mkdocs build

wheel:
	PYTHON=$(PYTHON) TORCH='$(TORCH)' .ci/wheel

check: test lint docs wheel

benchmarks: $(READY)
	$(BIN)/pip install --quiet --editable ".[peers]"
	$(BIN)/python benchmarks/fused.py
	$(BIN)/python benchmarks/layers.py
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/distilbert.py
	$(BIN)/python benchmarks/backward.py
	$(BIN)/python benchmarks/masks.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/activations.py
	$(BIN)/python benchmarks/embeddings.py
	$(BIN)/python benchmarks/scaling.py

# torch goes in first, so that the range in pyproject.toml does not choose another release.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) $(TORCH)
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable ".[gguf,hf,onnx,parquet,speech,dev]"
	touch $@
