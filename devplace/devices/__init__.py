"""Devices, their scopes, backends, random generators and streams."""
