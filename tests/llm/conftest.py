from unittest import mock

import pytest

from numfmt.llm.config import READERS
from numfmt.llm.models import ARCHITECTURES


@pytest.fixture(autouse=True)
def _forget_registered_architectures():
    with mock.patch.dict(ARCHITECTURES), mock.patch.dict(READERS):
        yield
