import pytest

from tests.launching import warm  # noqa: F401


@pytest.fixture(autouse=True)
def _always_warm(warm):  # noqa: F811
    """A fixture of a wider scope comes before this one, and so starts a fork server of its own."""
