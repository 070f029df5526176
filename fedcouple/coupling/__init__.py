"""The mathematics: arrays in, plain results out."""
