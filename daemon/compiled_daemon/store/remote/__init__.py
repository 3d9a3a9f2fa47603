"""The shared tier, through which the daemons of a fleet pass binaries to each other."""
