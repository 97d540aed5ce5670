"""Places that hold bytes under keys. They know nothing of Zarr's formats."""
