PYTHON ?= python3
# timm needs the torchvision that was built for this torch.
TORCH ?= torch==2.14.1 torchvision==0.29.1
VENV ?= .venv
BIN := $(VENV)/bin
# A machine with a GPU and no nvcc takes the compiler from NVIDIA's wheels.
S2ANET_CUDA ?= $(if $(shell command -v nvidia-smi),$(if $(shell command -v nvcc),,pypi))

# About a minute of tests, across most packages.
QUICK := tests/structures tests/evaluation tests/visualization tests/datasets/annotations \
	tests/datasets/discovery tests/datasets/images tests/datasets/tiling tests/layers \
	tests/models/test_head.py tests/engine/config tests/apis/test_tile_merger.py \
	tests/compatibility/test_surface.py

.PHONY: demo quick test lint docs install nvcc

demo: install
	$(BIN)/s2anet demo

# Passive waiting keeps the two workers' threads from spinning against each other.
test: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist worksteal

quick: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal $(QUICK)

docs: install
	$(BIN)/mkdocs build --strict

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed

nvcc: install
	$(BIN)/python ops/build_cuda.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# opencv-python needs libGL, which slim images lack; the headless build does not.
$(VENV)/installed: pyproject.toml setup.py s2anet_mmcv.pth $(wildcard ops/*.py ops/*/*.*) | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH)
	S2ANET_CUDA=$(S2ANET_CUDA) $(BIN)/pip install --quiet --editable ".[dev,geo,onnx,openvino,timm]"
	$(BIN)/python -c "import cv2" 2>/dev/null || { \
		$(BIN)/pip uninstall --quiet --yes opencv-python opencv-python-headless && \
		$(BIN)/pip install --quiet opencv-python-headless; }
	touch $@
