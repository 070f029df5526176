"""Federated learning on Flower that finds poisoning clients and shows the evidence."""

__version__ = "0.3.0"
