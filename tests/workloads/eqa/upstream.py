"""Files as EmbodiedQA writes them, and a frames.h5 as docs/eqa.md describes it, made without our writers."""

import json

import h5py
import numpy as np
import torch

WORDS = ["<NULL>", "<START>", "<END>", "<UNK>", "color", "is", "sofa", "the", "what"]
ANSWERS = ["brown", "living_room", "red"]
ENVS = ["h1", "h0", "h2"]
QUESTIONS = [[8, 4, 5, 7, 6, 2, 0, 0], [8, 5, 7, 6, 2, 0, 0, 0], [8, 4, 4, 4, 5, 7, 6, 2]]
# The id, environment and path of each row. Ids repeat across houses.
ROWS = {
    "train": [(417, 1, [0, 1, 2, 3, 4, 5, 6]), (3, 0, [2, 1]), (3, 1, [7])],
    "val": [(9, 2, [4, 5, 6]), (8, 2, [0, 1, 2, 3, 4])],
}


def shade(env, frame):
    return 10 + 80 * env + 9 * frame


def write_folder(folder, side=16):
    folder.mkdir(exist_ok=True)
    numbered = [
        {name: number for number, name in reversed([*enumerate(names)])} for names in (WORDS, ANSWERS)
    ]
    (folder / "vocab.json").write_text(
        json.dumps({"questionTokenToIdx": numbered[0], "answerTokenToIdx": numbered[1]})
    )
    data = {"envs": ENVS}
    with h5py.File(folder / "frames.h5", "w") as frames:
        frames.attrs["format"] = 1
        for split, rows in ROWS.items():
            with h5py.File(folder / f"{split}.h5", "w") as file:
                file["idx"] = [idx for idx, _, _ in rows]
                file["questions"] = np.array(QUESTIONS[: len(rows)], np.int16)
                file["answers"] = np.arange(len(rows))
                file["action_labels"] = np.array([[1, 2, 5, 0]] * len(rows), np.int16)
                file["action_lengths"] = np.full(len(rows), 2, np.int16)
            data[f"{split}_env_idx"] = [env for _, env, _ in rows]
            data[f"{split}_pos_queue"] = [[[3.0, 1.0, 4.0, 90]] * len(path) for _, _, path in rows]
            data[f"{split}_boxes"] = [[]] * len(rows)
            for number in set(data[f"{split}_env_idx"]):
                own = [(idx, path) for idx, env, path in reversed(rows) if env == number]
                pixels = np.stack([np.full((side, side, 3), shade(number, n), np.uint8) for n in range(8)])
                group = frames.create_group(ENVS[number])
                group.create_dataset("frames", data=pixels, chunks=(1, side, side, 3), fletcher32=True)
                group[f"{split}_idx"] = [idx for idx, _ in own]
                group[f"{split}_paths"] = [path + [-1] * (7 - len(path)) for _, path in own]
    (folder / "data.json").write_text(json.dumps(data))
    return folder


def _layers(shapes):
    return {
        f"{name}.{part}": torch.randn(shape if part == "weight" else shape[:1]) / np.prod(shape[1:]) ** 0.5
        for name, shape in shapes.items()
        for part in ("weight", "bias")
    }


def cnn_state(dead_heads=True):
    state = _layers({"classifier.0": (4, 32, 5, 5), "encoder_depth": (1, 512, 1, 1)} if dead_heads else {})
    for block, (channels, filters) in enumerate([(3, 8), (8, 16), (16, 32), (32, 32)], 1):
        state |= _layers(
            {f"conv_block{block}.0": (filters, channels, 5, 5), f"conv_block{block}.1": (filters,)}
        )
        state[f"conv_block{block}.1.running_mean"] = torch.randn(filters) / 10
        state[f"conv_block{block}.1.running_var"] = torch.rand(filters) + 0.5
    return state


def model_state(input_type, dead_heads=True):
    rnn = "rnn" if input_type == "ques" else "q_rnn"
    state = {f"{rnn}.embed.weight": torch.randn(len(WORDS), 64)}
    for name in ["ih_l0", "hh_l0", "ih_l1", "hh_l1"]:
        state |= {
            f"{rnn}.rnn.weight_{name}": torch.randn(256, 64) / 8,
            f"{rnn}.rnn.bias_{name}": torch.randn(256),
        }
    state |= _layers({"classifier.1": (64, 64), "classifier.4": (len(ANSWERS), 64)})
    if input_type != "ques":
        state |= _layers(
            {"cnn_fc_layer.0": (64, 3200), "img_tr.0": (64, 64), "ques_tr.0": (64, 64), "att.2": (1, 128)}
        )
        state |= {f"cnn.{key}": value for key, value in cnn_state(dead_heads).items()}
    return state


def save_old(content, path):
    """In torch's format from before zip archives, with storages that claim to be on a GPU."""
    torch.save(content, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))
    assert b"cuda:0" in path.read_bytes()
    return str(path)
