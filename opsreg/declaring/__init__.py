"""Turns what an author writes into the declarations of an op and its gradient."""
