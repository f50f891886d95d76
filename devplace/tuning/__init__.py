"""Rewrites of a forward graph for training: batch norm on batch statistics, and faster forms for the CPU."""

from devplace.tuning.batch_norm import BatchStatistics
from devplace.tuning.parameters import Layout
from devplace.tuning.rewrite import TrainingGraph, rewrite_for_training

__all__ = ["BatchStatistics", "Layout", "TrainingGraph", "rewrite_for_training"]
