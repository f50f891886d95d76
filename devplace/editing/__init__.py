"""Looking at nets, changing them and making new ones."""

from devplace.editing import initializers
from devplace.editing.builder import NetBuilder
from devplace.editing.comparing import Difference, diff
from devplace.editing.deploying import strip_training
from devplace.editing.editor import Editor
from devplace.editing.folding import fold_batch_norm
from devplace.editing.inspecting import Summary, inspect
from devplace.editing.joining import join
from devplace.editing.ready_made import edit, freeze, new_head
from devplace.editing.replicas import take_replica
from devplace.editing.sequence import Node

__all__ = [
    "Difference",
    "Editor",
    "NetBuilder",
    "Node",
    "Summary",
    "diff",
    "edit",
    "fold_batch_norm",
    "freeze",
    "initializers",
    "inspect",
    "join",
    "new_head",
    "strip_training",
    "take_replica",
]
