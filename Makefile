# ONNX Runtime has no build for a later Python yet. All else runs on one.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt

.PHONY: demo lab docs test test-slow gpu-check export constraints

demo: .venv/has-mqsmot  ## track the bundled clip into runs/demo, then train and write one table at toy scale
	$(BIN)/mqsmot track mqsmot/assets/demo.mp4 --out runs/demo --video
	$(BIN)/mqsmot reproduce table-5.10 --scale toy
	@echo "Watch runs/demo/demo.mp4. The table above is in runs/toy/tables."

lab: .venv/has-tools  ## JupyterLab, at the first guide
	PATH="$(abspath $(BIN)):$$PATH" jupyter lab --allow-root --LabApp.default_url=/lab/tree/nbs/guides/01_track_a_video.ipynb $(LAB_OPTIONS)

docs: .venv/has-tools  ## the site, in _docs/
	$(BIN)/python docs/build_site.py
	if command -v quarto >/dev/null; then quarto render _proc; else $(MAKE) .venv/quarto && micromamba run -p $(abspath .venv/quarto) quarto render _proc; fi
	@echo "Serve it with: python3 -m http.server --bind 127.0.0.1 --directory _docs"

test: .venv/has-tools  ## lint, types, the notebooks' own checks, and tests/ (which starts with the export check)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/nbdev-test --n-workers 0 --skip-folder-re '^[_.]|^guides'
	$(BIN)/pytest -m "not slow"

test-slow: .venv/has-tools  ## guides, experiments, packaging, full-size models, and real data if $MQSMOT_DATA is set
	$(BIN)/pytest -m slow

gpu-check: .venv/has-tools  ## on a machine with a GPU: all that takes another path there, with a line for each check
	$(BIN)/python -c "import torch; print(torch.__version__, torch.cuda.get_device_name(), 'x', torch.cuda.device_count())"
	$(BIN)/pytest -v -rsP --durations=5 tests/test_gpu.py tests/test_operator_cuda.py

export: .venv/has-tools  ## after editing a notebook: format it, clean it, and write mqsmot/ and README.md
	$(BIN)/ruff format .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export
	$(BIN)/python docs/settings_page.py > docs/configuration.md
	$(BIN)/python docs/readme.py

constraints: | $(BIN)/pip  ## after changing settings.ini: pin what is new, for every platform; UPGRADE=--upgrade renews all
	$(BIN)/pip install uv
	$(BIN)/uv pip compile setup.py --all-extras --universal --python-version $$(cat .python-version) --no-annotate --quiet --no-python-downloads \
		--custom-compile-command "make constraints" --output-file constraints.txt $(UPGRADE)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# An isolated build would fetch the newest setuptools, whatever the constraints say.
.venv/has-setuptools: constraints.txt | $(BIN)/pip
	$(INSTALL) setuptools
	touch $@

.venv/has-mqsmot: settings.ini setup.py .venv/has-setuptools
	$(INSTALL) --no-build-isolation --editable .
	touch $@

.venv/has-tools: settings.ini setup.py .venv/has-setuptools
	$(INSTALL) --no-build-isolation --editable ".[dev,onnx,peers]"
	touch $@ .venv/has-mqsmot

.venv/quarto:
	@command -v micromamba >/dev/null || { echo "make docs needs Quarto (quarto.org), or micromamba to fetch it"; exit 1; }
	micromamba create --yes --prefix $(abspath $@) --channel conda-forge quarto
