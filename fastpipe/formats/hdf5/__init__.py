"""HDF5 and netCDF-4."""

from fastpipe.formats.protocol import Format


class Hdf5Format(Format):
    """Recognises nothing yet."""
