"""How a client reaches the daemon."""
