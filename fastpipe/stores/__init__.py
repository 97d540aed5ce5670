"""Places that hold bytes under keys. What the bytes mean is for `formats` to say."""
