import pytest

from tests.support import NoNamespacesError, two_hosts


@pytest.fixture
def hosts():
    """Two network namespaces joined by a link."""
    try:
        with two_hosts() as pair:
            yield pair
    except NoNamespacesError as error:
        pytest.skip(str(error))
