"""Other libraries' versions of the ops, as implementations to check."""
