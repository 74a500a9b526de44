"""What the backends share: how a formula meets its operands, approximations, the disk cache."""
