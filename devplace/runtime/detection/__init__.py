"""Running an R-CNN on photos: its inputs, the meaning of its outputs, and pictures of what it finds."""
