"""A soak test: a real job meets random faults, and an audit then accounts for every prompt."""
