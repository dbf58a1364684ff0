import pytest

from tests.oracles import model


@pytest.fixture(scope="session")
def oracle(checkpoint):
    return model.load(checkpoint)
