"""Caffe2 nets and weights: their values, their blob versions and their files."""

from devplace.net.loading import load
from devplace.net.model import Model
from devplace.net.ops import Argument, Net, Op

__all__ = ["Argument", "Model", "Net", "Op", "load"]
