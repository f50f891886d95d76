"""Training across ranks: the communicator, the strategies, launching and faults. It sees only flat arrays."""
