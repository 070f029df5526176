"""The ground truth of a simulation. No defence may import it."""
