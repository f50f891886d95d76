"""The operators of Detectron and Detectron2 nets."""
