"""The tuner, and the files that other tuners write."""
