"""Datasets: arrays, Caffe2's databases and images, checked against what a net takes."""

from devplace.data.dataset import Dataset
from devplace.data.images import ImageOptions
from devplace.data.opening import open_dataset, read_arrays

__all__ = ["Dataset", "ImageOptions", "open_dataset", "read_arrays"]
