"""What every loader shares: epochs, ranks, resume, and the arguments of a DataLoader."""
