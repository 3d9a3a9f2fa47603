"""What the daemon keeps: in memory, on disk, in databases, in bundles and on servers."""
