"""A NumPyClient app for Flower."""
