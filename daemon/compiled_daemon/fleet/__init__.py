"""Other machines: a shared tier on Redis, and builds on Dask."""
