import os
from functools import cache
from pathlib import Path

import pytest

# These build many kernels or restart servers. They start first, so that no worker is left alone with one at the end.
SLOW = {
    *("test_engine", "test_float_engine", "test_gemm", "test_litert_agreement", "test_oclgrind", "test_vectors"),
    *("test_workers", "test_graph_engine", "test_denoisers", "test_pull", "test_published_models", "test_acknowledged"),
    *("test_console", "test_crash", "test_docs", "test_dtln_served", "test_durability", "test_replicas"),
    "test_acknowledged",
}


@pytest.fixture(scope="session")
def shared():
    """The folder of other people's models and vectors, which the repository does not hold."""
    folder = Path(os.environ.get("QLSTM_SHARED", Path(__file__).parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip("the shared models and vectors are absent")
    return folder


@pytest.fixture(scope="session", autouse=True)
def own_state_directory(tmp_path_factory):
    """A server that is given no --state must not find the user's sessions, nor the other worker's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QLSTM_STATE", str(tmp_path_factory.mktemp("state") / "state.db"))
        yield


@cache
def _open(kernels=None):
    from qlstm.engine import open_device

    return open_device(os.environ.get("QLSTM_DEVICE"), kernels)


@pytest.fixture(scope="session")
def device():
    return _open()


@pytest.fixture(scope="session", params=["native", "portable"])
def each_device(request):
    """The best device with its own kernels (tensor cores or CPU vectors), then with the portable ones."""
    return _open(None if request.param == "native" else "portable")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in SLOW)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With QLSTM_NO_SKIPS set, as on a GPU, an exactness test that did not run is a failure."""
    report = yield
    if report.skipped and os.environ.get("QLSTM_NO_SKIPS") and item.get_closest_marker("exactness"):
        report.outcome = "failed"
        report.longrepr = f"an exactness test was skipped: {report.longrepr}"
    return report
