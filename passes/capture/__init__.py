"""From a model and one call of it to an ATen graph that holds all of its noise."""
