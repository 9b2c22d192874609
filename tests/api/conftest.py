import pytest


@pytest.fixture
def project(workshop):
    """The usual fixture under another name, since `workshop` is the library in these tests."""
    return workshop
