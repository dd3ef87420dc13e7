import pytest

from tests.cli.shell import Shell
from tests.real import coder


@pytest.fixture(scope="session")
def sdist(tmp_path_factory):
    return coder.fetch(tmp_path_factory.mktemp("sdist"))


@pytest.fixture
def sh(world, capfd):
    """A person's shell, with the shared server as its cluster."""
    with Shell(world, capfd) as shell:
        yield shell


@pytest.fixture
def bare_sh(bare, capfd):
    """The same on a new machine, with no server yet."""
    with Shell(bare, capfd) as shell:
        yield shell
