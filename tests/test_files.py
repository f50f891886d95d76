import errno
import mmap
import os
import subprocess
import sys

import numpy as np
import pytest

from devplace import load
from devplace.errors import FileError
from devplace.files import Outputs, array_chunks, atomic_write, read_bytes, read_text
from devplace.net import folders
from tests.support.formats import TEXT_FORMS, resident_bytes, small_model, written

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_text_in_any_encoding(tmp_path, form):
    assert read_text(written(tmp_path / "t", TEXT_FORMS[form]("a café\n“b”\n"))) == "a café\n“b”\n"


@pytest.mark.parametrize("name", ["absent", ".", pytest.param(os.devnull, marks=posix_only)])
def test_what_cannot_be_read(tmp_path, name):
    with pytest.raises(FileError, match="Check the path"):
        read_bytes(tmp_path / name)


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (1_300_000,), (2, 700_000)])
def test_chunks_are_small_and_in_c_order(shape):
    array = np.asarray(np.arange(np.prod(shape), dtype="i4").reshape(shape), order="F")
    chunks = list(array_chunks(array))
    assert b"".join(chunk.data for chunk in chunks) == array.tobytes()
    assert max(chunk.nbytes for chunk in chunks) <= 2 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_chunks_of_a_mapped_file_leave_memory(tmp_path):
    content = read_bytes(written(tmp_path / "large", b"\x01" * (40 << 20)))
    assert isinstance(content, mmap.mmap)
    assert sum(np.count_nonzero(chunk) for chunk in array_chunks(np.frombuffer(content, "u1")[7:])) == (40 << 20) - 7
    assert resident_bytes(tmp_path / "large") < 8 << 20


def test_files_appear_together_and_only_at_the_end(tmp_path):
    with Outputs() as outputs:
        for name in "ab":
            with outputs.open(tmp_path / "new" / name, durable=True) as file:
                file.write(name.encode())
        assert not (tmp_path / "new" / "a").exists()
    assert contents(tmp_path / "new") == {"a": b"a", "b": b"b"}


@posix_only
def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(written(tmp_path / "real", "old"))
    with atomic_write(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_bytes() == b"new"


def test_a_folder_is_not_replaced_by_a_file(tmp_path):
    with pytest.raises(FileError, match="it is a folder"), atomic_write(tmp_path):
        pass


@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), FileError)]
)
def test_a_save_that_stops_in_its_second_file_changes_nothing(tmp_path, monkeypatch, failure, raised):
    small_model("old_").save(tmp_path)
    before = contents(tmp_path)

    def write(net, file):
        file.write(b"a part")
        if not net.name:
            raise failure

    monkeypatch.setattr(folders, "write_binary_net", write)
    for folder in (tmp_path, tmp_path / "new" / "deeper"):
        with pytest.raises(raised):
            small_model().save(folder)
    assert contents(tmp_path) == before


SAVE_UNDER_A_LIMIT = """
import os, resource, sys
import devplace.net
model = devplace.load(sys.argv[1])
os.chdir(sys.argv[2])
if sys.argv[3] == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
else:
    os.chmod(".", 0o555)
    if os.getuid() == 0:
        os.setuid(65534)  # Permissions do not bind root.
try:
    model.save(".")
except devplace.DevplaceError as error:
    print(error)
"""


@posix_only
@pytest.mark.parametrize(("limit", "message"), [("full", "File too large"), ("read-only", "Permission denied")])
def test_a_write_that_the_system_refuses_changes_nothing(tmp_path, limit, message):
    small_model().save(tmp_path / "new")
    small_model("old_").save(tmp_path / "old")
    before = contents(tmp_path / "old")
    command = [sys.executable, "-B", "-c", SAVE_UNDER_A_LIMIT, tmp_path / "new", tmp_path / "old", limit]
    output = subprocess.check_output(command, text=True)
    (tmp_path / "old").chmod(0o755)
    assert output.startswith("cannot write")
    assert message in output
    assert contents(tmp_path / "old") == before
    assert load(tmp_path / "old") == small_model("old_")
