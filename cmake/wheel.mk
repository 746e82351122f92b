# `make wheel` leaves in dist/wheel one wheel for every supported card and Python, which needs no compiler. It runs
# wherever glibc and libstdc++ are as new as this machine's, so a release is built in a manylinux container.
WHEEL_ARCHITECTURES ?= all
PYPI_LIMIT_BYTES := 100000000

.PHONY: wheel wheel-test

wheel: .venv/.extra-wheel
	$(VENV)/bin/python -B cmake/build_backend.py ON | xargs -r $(INSTALL)
	rm -rf dist/wheel build/wheel/unrepaired
	$(VENV)/bin/python -m pip wheel --no-build-isolation --no-deps --wheel-dir build/wheel/unrepaired . \
	  -C build-dir=build/wheel -C wheel.py-api=cp311 -C cmake.define.HALFBYTE_CUDA=ON \
	  -C 'cmake.define.HALFBYTE_CUDA_ARCHITECTURES=$(WHEEL_ARCHITECTURES)'
	$(VENV)/bin/auditwheel repair --wheel-dir dist/wheel build/wheel/unrepaired/*.whl
	test $$(stat --format %s dist/wheel/*.whl) -le $(PYPI_LIMIT_BYTES)

# In a clean environment of $(PYTHON), on the GPU if there is one.
wheel-test:
	rm -rf build/wheel-test
	$(PYTHON) -m venv build/wheel-test
	build/wheel-test/bin/pip install --quiet dist/wheel/*.whl
	build/wheel-test/bin/halfbyte doctor
	build/wheel-test/bin/halfbyte demo --out build/wheel-test/demo
