"""Finds out why a training loop is slow."""
