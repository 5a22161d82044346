VENV := .venv
BIN := $(VENV)/bin

.PHONY: test lint format

test: lint
	cargo test --locked --workspace
	$(BIN)/pytest

lint: $(VENV)/installed
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: $(VENV)/installed
	cargo fmt --all
	$(BIN)/ruff format

$(VENV)/installed: tests/requirements.txt
	python3 -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --requirement $<
	touch $@
