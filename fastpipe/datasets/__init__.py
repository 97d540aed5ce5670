"""Datasets: from the user's arguments and the stored arrays to the fields of a sample."""
