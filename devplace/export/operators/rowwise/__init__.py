"""Embedding tables quantised row by row: making them, restoring them and looking rows up."""
