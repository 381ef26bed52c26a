"""The reference's default runners: NumPy code arranged to use BLAS and the CPU's caches well.

The conformance suite checks them against the plain `formulas`, like any other backend's runners.
"""
