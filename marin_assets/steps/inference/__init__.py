"""What the steps that use a finished model share, with each other and with training."""
