"""One chunk's stored bytes to its values, with every size checked on the way."""
