"""What every op family stands on: PyTorch's private names, registration and argument checks."""
