"""Products, matrices and transforms."""
