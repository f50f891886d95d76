import pytest

from devplace.devices import FallbackList
from devplace.errors import UsageError


@pytest.mark.parametrize(
    ("entries", "labels", "listed"),
    [
        ([], ["BBoxTransform"], True),
        ([], ["Conv", "BBox"], False),
        ("TopK", ["TopK"], True),
        (["Top"], ["TopK"], False),
        (["head/*"], ["FC", "head/fc1"], True),
        (["x[0]"], ["FC", "x[0]"], True),
        (["a=b"], ["FC", "a=b"], True),
        (["!GenerateProposals"], ["GenerateProposals"], False),
        (["*Pool", "!pool1"], ["MaxPool", "pool1"], False),
        (["!pool1", "*Pool"], ["MaxPool", "pool1"], True),
        (["cuda=TopK"], ["TopK"], True),
        (["cuda:1=TopK"], ["TopK"], True),
        (["cuda:0=TopK", "hip=TopK"], ["TopK"], False),
        (["cuda=!BBox*"], ["BBoxTransform"], False),
    ],
)
def test_the_last_matching_entry_decides(entries, labels, listed):
    assert (FallbackList(entries, "cuda:1").reason(*labels) is not None) == listed


def test_entries_that_matched_nothing_are_known():
    listed = FallbackList(["TopK", "Topk", "hip=Relu"], "cuda")
    assert listed.reason("TopK") == "matches the fallback entry 'TopK'"
    assert listed.unmatched == ["Topk"]


@pytest.mark.parametrize("entry", ["", "!", "cuda="])
def test_an_empty_entry_is_refused(entry):
    with pytest.raises(UsageError, match="names no operator"):
        FallbackList([entry], "cuda")
