"""What is checked before the first step: isolation, precision and the hardware."""
