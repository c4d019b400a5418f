"""The words that data sets use for their splits."""

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}


def split_named(word: str) -> str | None:
    """The split that a word stands for, in any letter case."""
    return next((split for split, names in SPLIT_NAMES.items() if word.lower() in names), None)
