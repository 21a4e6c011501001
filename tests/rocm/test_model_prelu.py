"""ops.prelu's tests of every device, collected again here to run on the host model."""

import pytest
from test_prelu import test_values_gradients_and_memory_format  # noqa: F401
from wavefront_model import on_device


@pytest.fixture
def any_device():
    with on_device("model") as device:
        yield device
