"""What every wrapper shares: forwarding, foreign loaders, and working ahead on a thread."""
