"""Looking at nets, changing them and making new ones."""

from devplace.editing import initializers
from devplace.editing.builder import NetBuilder
from devplace.editing.editor import Editor
from devplace.editing.folding import fold_batch_norm
from devplace.editing.sequence import Node

__all__ = ["Editor", "NetBuilder", "Node", "fold_batch_norm", "initializers"]
