"""What a model costs, layer by layer."""
