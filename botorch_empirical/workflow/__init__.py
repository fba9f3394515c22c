"""From a raw history to the next experiment."""
