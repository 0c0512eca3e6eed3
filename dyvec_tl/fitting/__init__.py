"""From shots to a vector."""
