"""From measurements to a verdict and advice."""
