"""Datasets: arrays, Caffe2's databases and images, checked against what a net takes."""

from devplace.data.dataset import Dataset
from devplace.data.images import ImageOptions
from devplace.data.opening import open_dataset, read_arrays
from devplace.data.preprocessing import model_metadata

__all__ = ["Dataset", "ImageOptions", "model_metadata", "open_dataset", "read_arrays"]
