"""Prequential description length: how many bits a learner needs to send held-out examples."""
