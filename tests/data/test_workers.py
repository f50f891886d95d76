import contextlib
import itertools
import os
import signal
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from devplace.data import ImageOptions, open_dataset, workers
from devplace.data.augmentation import Augmentation
from devplace.data.dataset import take_images
from devplace.data.decoding import ImageDecoder
from devplace.data.pixels import as_bytes
from devplace.errors import DataError
from devplace.net.schema import TensorProtos
from tests.support.formats import minidb_bytes, written

ROWS = np.arange(12)
IMAGES = ImageOptions(size=(9, 8), mean=(100, 110.5, 120), scale=(0.5, 1 / 58, 2))


@pytest.fixture
def folder(tmp_path):
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (len(ROWS), 20, 30, 3), np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"{index:02}.jpg")
    return tmp_path


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(workers, "PROCESSES_AFTER_IMAGES", 0)
    with contextlib.closing(workers.DecodingPool(3)) as pool:
        yield pool


def read(dataset, pool=None, augment="area,mirror,color"):
    draws = [Augmentation.parse(augment).draw(7, place) for place in ROWS]
    return take_images(dataset, ROWS, draws, pool or workers.DecodingPool(1))["data"]


def test_processes_give_the_samples_of_one_thread_and_may_be_killed(folder, pool, monkeypatch):
    records = {
        file.stem.encode(): TensorProtos(protos=[{"data_type": 4, "string_data": [file.read_bytes()]}])
        for file in sorted(folder.iterdir())
    }
    files = open_dataset(folder, images=IMAGES)
    content = minidb_bytes({key: record.SerializeToString() for key, record in records.items()})
    database = open_dataset(written(folder / "db", content), images=IMAGES)
    in_bytes = as_bytes(files, ["data"])[0]
    floats, pixels = read(files), read(in_bytes, augment="crop")
    with monkeypatch.context() as patch:
        patch.delattr(ImageDecoder, "decode")
        assert np.array_equal(read(files, pool), floats)
        assert np.array_equal(read(database, pool), floats)
        assert np.array_equal(read(in_bytes, pool, "crop"), pixels)
    processes = pool._processes
    os.kill(processes[0].pid, signal.SIGTERM)
    assert np.array_equal(read(files, pool), floats)
    pool.close()
    assert all(process.returncode is not None for process in processes)


@pytest.mark.parametrize(("rest", "has_processes"), [(0, True), (5, False)])
def test_only_workers_that_cannot_keep_up_start_processes(monkeypatch, rest, has_processes):
    times, started = itertools.accumulate(itertools.cycle([rest, 1])), []
    monkeypatch.setattr(workers, "time", SimpleNamespace(monotonic=lambda: next(times)))
    monkeypatch.setattr(workers.DecodingPool, "_start_process", lambda _: started.append(1))
    with contextlib.closing(workers.DecodingPool(3)) as pool:
        for _ in range(8):
            pool.run(lambda piece: None, range(3), 128)
    assert bool(started) == has_processes


def test_with_processes_a_file_gets_the_same_warning_and_the_same_error(folder, pool):
    for name in ("03.jpg", "07.jpg"):
        Image.new("RGBA", (30, 20), (1, 2, 3, 4)).save(folder / name, "PNG")
    dataset = open_dataset(folder, images=IMAGES)
    with warnings.catch_warnings(record=True, action="always") as said:
        with_processes = read(dataset, pool)
    assert ["has transparent pixels" in str(each.message) for each in said] == [True]
    assert np.array_equal(with_processes, read(dataset))
    (folder / "05.jpg").write_bytes((folder / "05.jpg").read_bytes()[:700])
    with pytest.raises(DataError, match=r"cannot read .*05\.jpg: the image is damaged"):
        read(dataset, pool)
