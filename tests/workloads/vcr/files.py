"""Small files in the forms of VCR and X-modaler."""

import json

import numpy as np


def record(number=0, **changes):
    """The examples have two to four answers, and two or three rationales. A change to None removes a key."""
    answers = [
        ["To", "serve", [1], "."],
        ["To", "wash", "it"],
        ["By", "mistake"],
        [[0, 1], "are", "toasting"],
    ]
    rationales = [["It", "is", "wet"], [[1], "reaches", "out"], ["It", "fell", "."]]
    whole = {
        "annot_id": f"val-{number}",
        "movie": "film",
        "metadata_fn": f"film/a.b@{number % 3}.json",
        "objects": ["person", "person", "cup"],
        "question": ["Why", "is", [0], "holding", [2], "?"],
        "answer_choices": answers[: 4 - number % 3],
        "answer_label": number % 2,
        "rationale_choices": rationales[: 3 - number % 2],
        "rationale_label": number // 2 % 2,
    }
    return {key: value for key, value in (whole | changes).items() if value is not None}


def write(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def write_regions(path, count=2, value=1.0, **changes):
    path.parent.mkdir(parents=True, exist_ok=True)
    arrays = {
        "features": np.full((count, 6), value) * np.arange(1, 7),
        "boxes": np.tile([64, 48, 320, 240], (count, 1)),
        "image_h": [480],
        "image_w": [640],
    }
    np.savez(path, **arrays | changes)


def write_data(root):
    """Returns the options that name it."""
    write(root / "train.jsonl", map(record, range(12)))
    write(root / "val.jsonl", map(record, range(8)))
    write(root / "test.jsonl", [record(n, answer_label=None, rationale_label=None) for n in range(5)])
    for image in range(3):
        for at, folder in enumerate(["up_down", "up_down_gt", "up_down_mirror", "up_down_gt_mirror"]):
            write_regions(root / "features" / folder / f"film/a.b@{image}.npz", image + 1, at + 1)
    return {"data": root, "features": root / "features"}
