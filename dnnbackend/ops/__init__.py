"""A file for each family of operations: descriptor, problem, validation and output shapes."""
