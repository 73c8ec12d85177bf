import contextlib
import os
import signal

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for _name in [name for name in os.environ if name.startswith("ZEROBAND_")]:
    del os.environ[_name]
# A shell's background job ignores Ctrl-C, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

import hypothesis  # noqa: E402
import pytest  # noqa: E402

from benchmarks import wan  # noqa: E402
from tests.support.cluster import Cluster  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def cluster(tmp_path):
    made = Cluster(tmp_path)
    yield made
    made.close()


@pytest.fixture
def network():
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(wan.Wan())
            made.host(1)
        except wan.UnavailableError as error:
            if os.environ.get("TEST_REQUIRE_NETWORK") == "1":
                raise
            pytest.skip(str(error))
        yield made


@pytest.fixture(scope="session")
def torch_layer():
    """Built ahead, so that no test's deadline has a compiler in it."""
    from concurrent.futures import ThreadPoolExecutor

    from zeroband_ext._torch import layer

    with ThreadPoolExecutor() as pool:
        list(pool.map(layer.build, layer.PARTS))
