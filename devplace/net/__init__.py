"""Caffe2 nets and weights: their values, their blob versions and their files."""
