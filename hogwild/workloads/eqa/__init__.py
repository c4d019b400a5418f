"""Embodied question answering: the question-answering half of EmbodiedQA (Das et al. 2018)."""
