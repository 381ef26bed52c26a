"""A simulated AMD device on which the real MIOpen runs. See docs/simulator.md."""
