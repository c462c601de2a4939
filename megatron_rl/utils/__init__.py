"""What every layer may use: errors, plugin loading, optional libraries and signals."""
