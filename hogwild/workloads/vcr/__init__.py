"""Two-task multiple choice over text and image regions, as in Visual Commonsense Reasoning (VCR)."""
