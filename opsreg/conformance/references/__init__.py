"""What a call should give, and how far from that a result may be."""
