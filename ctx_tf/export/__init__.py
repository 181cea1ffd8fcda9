"""Writing a model in the formats that servers load."""
