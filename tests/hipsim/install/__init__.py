"""Sets the simulator up in its cache folder. Uses the standard library only."""
