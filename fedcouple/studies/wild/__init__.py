"""Random small federations, on which any strategy is scored for harm and for protection."""
