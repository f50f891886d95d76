"""Data only: the protobuf schema, conversion rules and kernel tables."""
