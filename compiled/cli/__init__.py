"""The command line. Each module here holds a few related commands."""
