import signal

import pytest
from borrowed_forkserver import BorrowedForkserver
from hypothesis import HealthCheck, settings

from tunebook._measure.forkserver import Forkserver

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

# A shell that starts tests in the background makes them ignore Ctrl-C. The commands that they
# start would inherit that, and a test that interrupts one would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test fills the user's cache of libraries."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("TUNEBOOK_CACHE_DIR", raising=False)
        yield


@pytest.fixture(scope="session")
def forkserver():
    with Forkserver() as server:
        yield server


@pytest.fixture(scope="session")
def arm_runner(tmp_path_factory):
    from foreign_kernels import build_arm_runner  # it imports TVM, which many tests do without

    return build_arm_runner(tmp_path_factory.mktemp("arm"))


@pytest.fixture
def shared_forkserver(forkserver, monkeypatch):
    """For tests of what a run finds. Those of its processes or their environment go without."""
    for module in ("_api.migrate", "_api.precision", "_api.replay", "_api.run", "_api.tune"):
        monkeypatch.setattr(f"tunebook.{module}.Forkserver", lambda: BorrowedForkserver(forkserver))
    monkeypatch.setattr("tvm_support.Forkserver", lambda: BorrowedForkserver(forkserver))
