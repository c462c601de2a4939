"""Filters for data sets. Each writes a new file, and says what it removed and why."""
