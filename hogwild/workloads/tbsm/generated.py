"""A made-up log of events that rewards both a user's lasting taste and their latest clicks."""

import numpy as np

from hogwild.workloads.tbsm.events import Events

USERS, EVENTS_PER_USER, CATEGORIES, ITEMS_PER_CATEGORY, FAVOURITES = 1000, 100, 40, 50, 3
STAY, FAVOUR = 0.5, 0.8


def generate(seed: int, users: int = USERS) -> Events:
    """A user stays in a category or else moves on, mostly to a favourite. Some items are more popular."""
    rng = np.random.default_rng(seed)
    shape = (users, EVENTS_PER_USER)
    favourites = rng.integers(CATEGORIES, size=(users, FAVOURITES))
    favoured = np.take_along_axis(favourites, rng.integers(FAVOURITES, size=shape), axis=1)
    moves = np.where(rng.random(shape) < FAVOUR, favoured, rng.integers(CATEGORIES, size=shape))
    last_move = np.maximum.accumulate(np.arange(EVENTS_PER_USER) * (rng.random(shape) >= STAY), axis=1)
    categories = np.take_along_axis(moves, last_move, axis=1)
    items = categories * ITEMS_PER_CATEGORY + (ITEMS_PER_CATEGORY * rng.random(shape) ** 2).astype(int)
    user_names, item_names, category_names = (
        [f"{kind}{number}" for number in range(count)]
        for kind, count in [
            ("user", users),
            ("item", CATEGORIES * ITEMS_PER_CATEGORY),
            ("category", CATEGORIES),
        ]
    )
    return Events(
        np.arange(users).repeat(EVENTS_PER_USER),
        items.reshape(-1),
        categories.reshape(-1),
        np.sort(rng.random(shape), axis=1).reshape(-1),
        (user_names, item_names, category_names),
    )
