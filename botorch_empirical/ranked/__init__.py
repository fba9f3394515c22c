"""Tasks that share a ranking of the inputs, each on a scale of its own."""
