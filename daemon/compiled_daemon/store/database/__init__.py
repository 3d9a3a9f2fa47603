"""What is kept in SQLite: tuning data, which is the user's, and recipes."""
