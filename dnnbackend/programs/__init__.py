"""Whole functions as one launch: traced into steps, rewritten by passes, and planned."""
