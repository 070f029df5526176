"""Sweeps, and the studies that are written as sweeps."""
