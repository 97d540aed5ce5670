"""All the C code, and its linking to the codecs of our dependencies."""
