"""All that other hosts can reach of a server: the Fleet API, guarded against hostile clients."""
