"""What the daemon keeps."""
