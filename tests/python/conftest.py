import compileall
import os
import shutil
import signal
from pathlib import Path

import pytest
import support

import halfbyte as hb

SHARED = Path(os.environ.get("HALFBYTE_SHARED", Path(__file__).parents[3] / "shared"))


# The models are tiny, so PyTorch's and NumPy's threads would only wait for each other, at ten times the cost.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# An editable install has no bytecode, and where Python may not write any, every child process would compile.
compileall.compile_dir(Path(hb.__file__).parent, quiet=2)

# A shell starts a background job with Ctrl-C ignored, and the runs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    """Finds a file among the outside test data, which is kept beside the checkout."""

    def find(name):
        path = SHARED / name
        if not path.exists():
            missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            missing(f"{path} is missing: outside test data is not part of the repository")
        return path

    return find


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    """Each device that opens. Under HALFBYTE_REQUIRE_GPU=1, a GPU that does not is a failure."""
    try:
        hb.quantize([[0.0] * 16], device=request.param)
    except hb.InputError as error:
        (pytest.fail if os.environ.get("HALFBYTE_REQUIRE_GPU") == "1" else pytest.skip)(str(error))
    return request.param


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a Qwen3-MoE with random weights, whose tokens are bytes. Tests must not change it."""
    return support.make_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="module")
def browser():
    missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        missing("there is no browser to show pages in; install chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
