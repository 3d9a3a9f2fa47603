"""The public clients and functions, put together from the calls of all other parts."""
