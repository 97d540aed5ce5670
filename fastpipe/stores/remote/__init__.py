"""Stores across a network: HTTP, S3 and any other of fsspec's file systems."""
