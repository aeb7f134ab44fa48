"""Image captioning models."""
