"""The calls that the kit tries."""
