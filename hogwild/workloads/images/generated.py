"""The images that stand in when no data is given: noisy shapes of random size, place and brightness."""

import numpy as np

from hogwild.readers.labelled_images import ArrayPixels, Split

SIDE = 16


def generate(count: int, seed: int) -> Split:
    rng = np.random.default_rng(seed)
    centre_x, centre_y = rng.uniform(6, SIDE - 7, (2, count, 1, 1))
    radius = rng.uniform(3.5, 6, (count, 1, 1))
    x = np.abs(np.arange(SIDE) - centre_x) / radius
    y = np.abs(np.arange(SIDE)[:, None] - centre_y) / radius
    distance, box = np.hypot(x, y), np.maximum(x, y)
    shapes = {
        "cross": (box < 1) & (np.abs(x - y) < 0.3),
        "disc": distance < 1,
        "frame": (box < 1) & (box > 0.65),
        "plus": (box < 1) & (np.minimum(x, y) < 0.25),
        "ring": (distance < 1) & (distance > 0.6),
        "square": box < 1,
    }
    kinds = rng.integers(len(shapes), size=count)
    masks = np.stack(list(shapes.values()))[kinds, np.arange(count)]
    pixels = masks * rng.uniform(100, 200, (count, 1, 1)) + rng.normal(40, 20, masks.shape)
    images = ArrayPixels(pixels.clip(0, 255).astype(np.uint8), "generated")
    return Split(images, np.arange(count), np.array(list(shapes))[kinds])
