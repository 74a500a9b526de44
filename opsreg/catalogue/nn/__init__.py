"""The layers of neural networks, their losses and their optimisers."""
