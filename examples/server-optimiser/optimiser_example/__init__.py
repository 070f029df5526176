"""A Flower app with a server optimiser."""
