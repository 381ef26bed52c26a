"""The reference's default runners: NumPy arranged for BLAS and for the caches.

They are held to the plain `formulas`, like any other backend's.
"""
