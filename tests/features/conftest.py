import pytest

from fedweave.client_app.features.extractor import Extractor


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDWEAVE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def computed(monkeypatch):
    """Notes the size of each batch of real images that goes through a body."""
    sizes, call = [], Extractor.__call__

    def counting(extractor, images):
        sizes.append(len(images))
        return call(extractor, images)

    monkeypatch.setattr(Extractor, "__call__", counting)
    return sizes
