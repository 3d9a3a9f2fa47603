"""What the daemon does for each request: one class for each family of messages."""
