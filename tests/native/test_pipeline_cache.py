from concurrent.futures import ThreadPoolExecutor

import pytest

import vkaccel
from tests.support import identity_graph, unshared_device
from vkaccel.native.api import vk


@pytest.fixture
def load(selector, tmp_path, monkeypatch):
    """Loads on a new device, and gives the size of the cached data that the driver was handed."""
    monkeypatch.setenv("VKACCEL_CACHE_DIR", str(tmp_path / "cache"))
    sizes, real = [], vk.vkCreatePipelineCache
    monkeypatch.setattr(vk, "vkCreatePipelineCache", lambda *a: sizes.append(a[1].initialDataSize) or real(*a))

    def load():
        with unshared_device(selector) as device:
            assert vkaccel.load(identity_graph(1), device=device).run({"x": [3]})["y"] == 3
        return sizes[-1]

    return load


def test_a_saved_cache_is_used_and_a_damaged_one_replaced(load, tmp_path):
    assert load() == 0 < load()
    (path,) = (tmp_path / "cache").iterdir()
    whole = path.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1])):
        path.write_bytes(damaged)
        assert load() == 0 < load()


def test_writers_at_once_leave_one_whole_file(selector, load, tmp_path):
    devices = [unshared_device(selector) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda device: vkaccel.load(identity_graph(1), device=device), devices))
    assert len(list((tmp_path / "cache").iterdir())) == 1
    assert load() > 0


def test_a_folder_that_cannot_be_written_is_no_error(load, tmp_path):
    (tmp_path / "cache").write_text("a file stands in the way, even for root")
    assert load() == load() == 0
