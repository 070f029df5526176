"""A scikit-learn app for Flower."""
