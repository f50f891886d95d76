"""The recipe of a training net: how its own operators turn gradients into new weights."""
