"""Aggregation rules: from a round's updates to one step."""
