"""Image classification, with a small MLP or CNN."""
