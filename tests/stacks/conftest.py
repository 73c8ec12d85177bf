import functools

import pytest

from tests.stacks import stacks
from tests.stacks.jobs import Launcher
from tests.stacks.runs import Run


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    stacks.write_assets(folder)
    return folder


@pytest.fixture(scope="session")
def run_of(request, assets, tmp_path_factory):
    """All the chosen stacks are imported at once, beside the first tests."""
    cases = (item.callspec.params for item in request.session.items if hasattr(item, "callspec"))
    families = {case["new_run"].family for case in cases if "new_run" in case}
    launchers = {family: Launcher(family) for family in families}

    def make(stack):
        if stack.family not in launchers:
            launchers[stack.family] = Launcher(stack.family)
        return Run(stack, launchers[stack.family], tmp_path_factory.mktemp(stack.name), assets)

    yield make
    for launcher in launchers.values():
        launcher.close()


@pytest.fixture(scope="session", params=stacks.ALL)
def new_run(request, run_of):
    return functools.partial(run_of, request.param)


@pytest.fixture
def run(new_run):
    made = new_run()
    yield made
    made.close()
