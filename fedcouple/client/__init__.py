"""The ClientApp, local training and attacks."""
