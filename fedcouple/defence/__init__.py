"""The stages between a round's updates and the next model."""
