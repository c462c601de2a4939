"""What a model is, in plain torch: its architecture, its weight names and its routing."""
