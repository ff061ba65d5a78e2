import signal

import pytest

from tests.support import NoNamespacesError, two_hosts

# Tests send Ctrl-C, which a job that a shell starts in the background ignores.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def hosts():
    """Two network namespaces joined by a link."""
    try:
        with two_hosts() as pair:
            yield pair
    except NoNamespacesError as error:
        pytest.skip(str(error))
