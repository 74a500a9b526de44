"""What a run found, and the forms that it is shown in."""
