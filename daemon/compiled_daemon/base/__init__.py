"""What every part needs: the log, counters, folders, tasks and the config in force."""
