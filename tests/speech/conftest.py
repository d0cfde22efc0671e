import pytest

from tests.support.speech import read_wav

JFK = (
    "And so my fellow Americans ask not what your country can do for you "
    "ask what you can do for your country"
)


@pytest.fixture(scope="session")
def jfk(data):
    return read_wav(data / "audio" / "jfk.wav")
