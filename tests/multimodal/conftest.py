import pytest

from tests.support.vision import FAMILIES, save_seeing


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The folder of each family's model."""
    root = tmp_path_factory.mktemp("seeing")
    return {family: save_seeing(root / family, family) for family in FAMILIES}
