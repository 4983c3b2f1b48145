"""The guard of weights that a library holds, with Linux watching pages and without."""

import os

import pytest

torch = pytest.importorskip("torch")

from tunebook._api.torch_backend import pages, weights  # noqa: E402
from tunebook._api.torch_backend.weights import Snapshot  # noqa: E402

COUNT = 50_000


@pytest.fixture(autouse=True, params=["watched", "compared"])
def is_watched(request, monkeypatch):
    def forbidden():
        raise PermissionError

    if request.param == "compared":
        monkeypatch.setattr(pages, "_descriptors", forbidden)
        return False
    try:
        pages._descriptors()
    except OSError:
        pytest.skip("this system does not let pages be watched")
    return True


@pytest.mark.parametrize("count", [1, 1000, COUNT])
def test_a_change_to_any_one_value_is_seen_by_every_snapshot(count):
    tensors = [torch.zeros(0), torch.zeros(count + 3)[3:], torch.zeros(2, count).T]
    snapshots = Snapshot(tensors), Snapshot(tensors)
    for place in {0, count // 2, count - 1, *range(1, count, 997)}:
        for number in (1, 2):
            for value, changed in [(-0.0, [number]), (0.0, [])]:
                tensors[number].numpy()[place] = value
                for snapshot in snapshots * 2:
                    assert snapshot.changed(tensors) == changed


def test_a_later_snapshot_hides_no_change_from_an_earlier_one():
    earlier = Snapshot([weight := torch.zeros(COUNT)])
    weight.data[COUNT // 2] = 1
    later = Snapshot([weight])
    assert (earlier.changed([weight]), later.changed([weight])) == ([0], [])
    weight.data = weight.clone()
    assert later.changed([weight]) == [0]


def test_pages_that_nothing_wrote_to_are_not_read(is_watched, monkeypatch):
    snapshot = Snapshot([weight := torch.zeros(COUNT)])
    monkeypatch.delattr(weights._Watched, "_read")
    assert weight.sum() == 0
    assert snapshot.changed([weight]) == []
    assert isinstance(snapshot._parts[0][0], weights._Watched) == is_watched


def test_a_write_by_the_kernel_or_to_a_mapped_file_is_not_missed(tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(4 * COUNT))
    tensors = [torch.from_file(str(path), shared, COUNT) for shared in (True, False)]
    snapshot = Snapshot(tensors := [*tensors, torch.zeros(COUNT)])
    with path.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), b"1234", 2 * COUNT)
        file.readinto(tensors[2].numpy())
    differing = [number for number, tensor in enumerate(tensors) if tensor.any()]
    assert {0, 2} <= set(differing)
    assert snapshot.changed(tensors) == differing


def test_a_forked_child_sees_its_own_changes_and_its_parent_the_shared_ones():
    snapshot = Snapshot(tensors := [torch.zeros(COUNT), torch.zeros(COUNT).share_memory_()])
    if (child := os.fork()) == 0:
        status = 1
        try:
            before = snapshot.changed(tensors)
            for tensor in tensors:
                tensor.numpy()[COUNT // 2] = 1
            status = int((before, snapshot.changed(tensors)) != ([], [0, 1]))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert snapshot.changed(tensors) == [1]
