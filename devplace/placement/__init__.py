"""Placing the operators of a Caffe2 net or an ONNX model on devices, with the copies that this needs."""

from devplace.net.copies import COPY_OPS
from devplace.placement.assignment import assign_devices, fall_back, place_fills
from devplace.placement.drawing import draw
from devplace.placement.explanation import Explanation
from devplace.placement.hints import fit_hints
from devplace.placement.insertion import insert_copies
from devplace.placement.mincut import minimize_copies
from devplace.placement.pipeline import PASSES, place
from devplace.placement.removal import remove_copies
from devplace.placement.report import explain
from devplace.placement.request import Request
from devplace.placement.verifier import misplaced

__all__ = [
    "COPY_OPS",
    "PASSES",
    "Explanation",
    "Request",
    "assign_devices",
    "draw",
    "explain",
    "fall_back",
    "fit_hints",
    "insert_copies",
    "minimize_copies",
    "misplaced",
    "place",
    "place_fills",
    "remove_copies",
]
