"""CouplingFilter's detector. It reads evidence alone, so an audit can replay it."""
