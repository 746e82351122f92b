# `make gpu-package` builds for a GPU machine ahead of time, on a machine that needs nvcc but no GPU.
# `make gpu-test` and `make gpu-bench` then run from that package, with the GPU machine's own Python.
GPU_PYTHON ?= $(PYTHON)
GPU_ARCHITECTURES ?= 90
GPU_PACKAGE := $(CURDIR)/dist/gpu
GPU_TOOLS := build/gpu-tools
FROM_PACKAGE := PYTHONPATH=$(GPU_PACKAGE)/site:$(PYTHONPATH) HALFBYTE_REQUIRE_GPU=1

.PHONY: gpu-package gpu-test gpu-bench gpu-all

gpu-package: .venv/.tools $(GPU_TOOLS)/.ready
	rm -rf $(GPU_PACKAGE)
	$(GPU_TOOLS)/bin/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir $(GPU_PACKAGE) . \
	  -C build-dir=build/gpu -C cmake.define.HALFBYTE_TESTS=ON -C cmake.define.HALFBYTE_CUDA=ON \
	  -C 'cmake.define.HALFBYTE_CUDA_ARCHITECTURES=$(GPU_ARCHITECTURES)'
	$(GPU_TOOLS)/bin/python -m zipfile --extract $(GPU_PACKAGE)/*.whl $(GPU_PACKAGE)/site
	chmod +x $(GPU_PACKAGE)/site/halfbyte/halfbyte_check
	strip -o $(GPU_PACKAGE)/site/halfbyte/halfbyte_tests build/gpu/bin/halfbyte_tests
	cp build/gpu/bin/libhalfbyte_fake_nccl.so $(GPU_PACKAGE)/site/halfbyte

gpu-all: gpu-test gpu-bench

gpu-test:
	$(FROM_PACKAGE) $(GPU_PACKAGE)/site/halfbyte/halfbyte_tests --gtest_brief=1 --gtest_filter='*cuda*'
	$(FROM_PACKAGE) $(PYTHON) -m pytest -k 'cuda or gpu'

gpu-bench:
	$(FROM_PACKAGE) $(PYTHON) -m halfbyte bench experts
	$(FROM_PACKAGE) $(PYTHON) -m halfbyte bench rollout --compare
	$(FROM_PACKAGE) $(PYTHON) -m halfbyte bench train
	$(FROM_PACKAGE) $(PYTHON) -m halfbyte bench loop

$(GPU_TOOLS)/.ready: pyproject.toml | .venv/.tools
	$(GPU_PYTHON) -m venv $(GPU_TOOLS)
	$(call listed,toml["build-system"]["requires"]) | $(GPU_TOOLS)/bin/pip install --quiet -r /dev/stdin
	@touch $@
