"""From what the user calls the loss to a part of the graph."""
