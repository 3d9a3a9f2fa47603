"""The socket: connections, and the life of the process."""
