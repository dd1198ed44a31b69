"""A pytest plugin: which tests a run takes, in what order, and which skips it forgives. PYTEST_DONT_REWRITE"""

import os

import pytest

NO_SHARED = "the shared models and vectors are absent"
NO_GPU = "needs a GPU"
MARKERS = [
    "slow: a long sweep, which `make test` leaves to `make test-slow`",
    "peer: needs a heavy package that CI lacks, and runs only with `-m peer`",
    "as_root: runs only for root",
]
# These restart servers or build many kernels. They start first, so that no worker is left alone with one at the end.
FIRST_FOLDERS = {"system", "engine"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out slow tests, unless a path, -m or -k chooses tests")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    option = config.option
    chosen = option.markexpr or option.keyword or config.args_source == pytest.Config.ArgsSource.ARGS
    unwanted = {
        "slow": option.quick and not chosen,
        "peer": option.markexpr != "peer",
        "as_root": not hasattr(os, "geteuid") or os.geteuid() != 0,
    }
    left_out = {item for item in items if any(unwanted.get(marker.name) for marker in item.iter_markers())}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    items.sort(key=lambda item: item.path.parent.name not in FIRST_FOLDERS)


def _judged(report, exactness):
    """QLSTM_NO_SKIPS=ci fails every skip but two. Any other value, as on a GPU, fails a skipped exactness test."""
    rule = os.environ.get("QLSTM_NO_SKIPS")
    if rule and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in (NO_SHARED, NO_GPU) if rule == "ci" else exactness:
            report.outcome, report.longrepr = "failed", f"skipped, which QLSTM_NO_SKIPS forbids: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _judged((yield), exactness=item.get_closest_marker("exactness"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    # The markers of a file that skips itself are unknown, so it may hold exactness tests.
    return _judged((yield), exactness=True)
