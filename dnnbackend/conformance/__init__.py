"""Holds a backend's runners to the oracle, on problems that hypothesis draws."""
