import os
from functools import cache
from pathlib import Path

import pytest

from selection import NO_SHARED

pytest_plugins = ["selection", "pytester"]

# Without this, a helper's failed assertion shows no values.
_HELPERS = {path.stem for path in (Path(__file__).parent / "support").glob("*.py")}
pytest.register_assert_rewrite(*_HELPERS - {"selection"})

# Each core has a test worker already. NumPy's threads would spin against the other one, for many times the work itself.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Servers keep to each model's first variants, so no test waits for the others or depends on when they are built.
os.environ.setdefault("QLSTM_VARIANTS", "first")


@pytest.fixture(scope="session")
def shared():
    """The folder of other people's models and vectors, which the repository does not hold."""
    folder = Path(os.environ.get("QLSTM_SHARED", Path(__file__).parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip(NO_SHARED)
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


@pytest.fixture(scope="session", params=["native", pytest.param("portable", marks=pytest.mark.slow)])
def each_device(request):
    """The best device with its own kernels (tensor cores or CPU vectors), then with the portable ones."""
    return _open(None if request.param == "native" else "portable")
