"""The ServerApp, the round loop and evaluation."""
