"""What clients and the daemon say to each other, and its form on the wire."""
