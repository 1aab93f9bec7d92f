"""Built-in word problems of two operations each, which need no download.

The kinds were chosen on problems from another seed, so that the default model gets 25 to 75% right.
Small models copy the worked example's subtraction into any problem that looks like it.
"""

import random

COUNT = 5000

_GOODS = ("coat", "bicycle", "lamp", "desk", "camera", "watch", "tent", "guitar")
_SELLERS = (
    ("baker", "rolls"),
    ("farmer", "eggs"),
    ("florist", "roses"),
    ("grocer", "lemons"),
    ("potter", "cups"),
)
_PLACES = (("town", "people"), ("village", "people"), ("school", "pupils"), ("forest", "deer"))
_BILLS = (("meal", "tip"), ("haircut", "tip"), ("ticket", "booking fee"), ("repair", "tax"))
_WORKERS = ("plumber", "tutor", "painter", "gardener", "mechanic")


def word_problems(count: int = COUNT, seed: int = 0) -> list[dict[str, str]]:
    """The same problems on every machine, with repeats among them."""
    chance = random.Random(seed)
    return [_problem(chance) for _ in range(count)]


def _problem(chance: random.Random) -> dict[str, str]:
    def below(end: int) -> int:
        return int(chance.random() * end)  # only random() is fixed across Python's versions

    x, y, z = 6 + below(12), 2 + below(4), 2 + below(8)
    good, worker = _GOODS[below(len(_GOODS))], _WORKERS[below(len(_WORKERS))]
    (seller, wares), (place, dwellers) = _SELLERS[below(len(_SELLERS))], _PLACES[below(len(_PLACES))]
    bill, extra = _BILLS[below(len(_BILLS))]
    kinds = [
        (
            f"A {good} costs ${20 * x}. It is on sale at {10 * y}% off. What is the sale price?",
            2 * x * (10 - y),
        ),
        (f"A {bill} costs ${10 * x}. A {10 * y}% {extra} is added. What is the total cost?", x * (10 + y)),
        (
            f"A {seller} has {10 * x} {wares} and sells {10 * y}% of them. How many {wares} are left?",
            x * (10 - y),
        ),
        (
            f"A {place} has {100 * x} {dwellers}. The population increases by {10 * y}%. "
            "What is the new population?",
            10 * x * (10 + y),
        ),
        (
            f"A triangular sail has a base of {2 * y} meters and a height of {x} meters. What is its area?",
            x * y,
        ),
        (
            f"A {worker} earns ${x} per hour and works {z} hours a day. "
            f"How much does the {worker} earn in {y} days?",
            x * y * z,
        ),
    ]
    question, answer = kinds[below(len(kinds))]
    return {"question": question, "answer": str(answer)}
