"""Starts and stops Flower's processes."""
