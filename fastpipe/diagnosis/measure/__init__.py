"""Times and inspects a training loop."""
