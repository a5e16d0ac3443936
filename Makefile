PYTHON ?= python3.14
OLDER_PYTHON ?= python3.11
INSTALLED := .venv/.installed

.PHONY: install run test test-gpu lint benchmark benchmark-install

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -e ".[dev]"
	touch $@

run: $(INSTALLED)
	.venv/bin/qfleet train cartpole/apex

test: $(INSTALLED)
	.venv/bin/pytest -n 2 --dist worksteal

test-gpu: $(INSTALLED)
	.venv/bin/pytest -m gpu

lint: $(INSTALLED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

BASELINES := .venv-baselines/.installed .venv-older-baselines/.installed

.venv-baselines/.installed: benchmarks/baselines/requirements.txt
.venv-baselines/.installed: UNPINNED = rl-games==1.6.5
.venv-older-baselines/.installed: benchmarks/baselines/older-requirements.txt
.venv-older-baselines/.installed: override PYTHON = $(OLDER_PYTHON)
$(BASELINES):
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -r $^
	$(if $(UNPINNED),$(@D)/bin/pip install --no-deps $(UNPINNED))
	touch $@

benchmark-install: $(INSTALLED) $(BASELINES)

# Set BENCHMARK_GROUPS to measure only some groups; `BENCHMARK_GROUPS=--list` prints their names.
benchmark: benchmark-install
	.venv/bin/python -m benchmarks.speed $(BENCHMARK_GROUPS)

.PHONY: docs
docs: $(INSTALLED)
	.venv/bin/zensical build --clean --strict
