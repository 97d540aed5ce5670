"""The measurements behind `fastpipe bench`."""
