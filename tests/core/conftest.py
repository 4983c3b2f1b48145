import pytest


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shared by the examples of a property, which each write their files anew."""
    return tmp_path_factory.mktemp("logs")
