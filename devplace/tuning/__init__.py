"""Rewrites of a graph for training: batch norm on batch statistics, and the forms that suit each kind of device."""

from devplace.tuning.batch_norm import BatchStatistics
from devplace.tuning.parameters import Layout
from devplace.tuning.rewrite import TrainingGraph, rewrite_for_training
from devplace.tuning.traffic import spare_memory

__all__ = ["BatchStatistics", "Layout", "TrainingGraph", "rewrite_for_training", "spare_memory"]
