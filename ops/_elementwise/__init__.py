"""tanh, sigmoid and add."""
