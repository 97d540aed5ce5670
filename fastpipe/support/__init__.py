"""Small helpers that know nothing of data, loaders or torch."""
