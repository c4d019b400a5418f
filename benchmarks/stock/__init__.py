"""Training a Task with stock PyTorch and none of the engine: the parts that all peers are built from."""
