"""A diagnosis as text, as a page and as JSON. Nothing here imports torch."""
