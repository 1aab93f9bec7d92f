"""Built-in word problems of two to four operations, which need no download."""

import random

COUNT = 5000

# Who holds the things, the things, what they come in, and how some are lost and gained.
_SCENES = [
    ("A baker", "rolls", "trays", "sells", "bakes"),
    ("A farmer", "eggs", "baskets", "sells", "collects"),
    ("A teacher", "pencils", "boxes", "hands out", "buys"),
    ("A florist", "roses", "vases", "sells", "cuts"),
    ("A librarian", "books", "crates", "lends", "receives"),
    ("A collector", "stamps", "albums", "gives away", "finds"),
    ("A gardener", "seeds", "packets", "plants", "buys"),
    ("A grocer", "lemons", "bags", "sells", "receives"),
    ("A potter", "cups", "cartons", "sells", "makes"),
    ("A coach", "balls", "nets", "loses", "buys"),
]


def word_problems(count: int = COUNT, seed: int = 0) -> list[dict[str, str]]:
    """The same problems on every machine. Their difficulty was set on another seed than the default."""
    chance = random.Random(seed)
    return [_problem(chance) for _ in range(count)]


def _problem(chance: random.Random) -> dict[str, str]:
    def between(low: int, high: int) -> int:
        return low + int(chance.random() * (high - low + 1))  # only random() is fixed across versions

    who, things, holders, loses, gains = _SCENES[between(0, len(_SCENES) - 1)]
    same = who.replace("A ", "The ")
    operations = (2, 2, 2, 3, 3, 4)[between(0, 5)]
    if between(0, 1):
        groups, each = between(2, 6), between(3, 9)
        total, story = groups * each, [f"{who} has {groups} {holders} with {each} {things} in each."]
        operations -= 1
    else:
        total = between(10, 40)
        story = [f"{who} has {total} {things}."]
    for done in range(operations):
        subject = f"Then {same.lower()}" if done else same
        if total > 4 and between(0, 1):
            change = between(2, min(total - 2, 12))
            total -= change
            story.append(f"{subject} {loses} {change} {things}.")
        else:
            change = between(2, 12)
            total += change
            story.append(f"{subject} {gains} {change} more {things}.")
    story.append(f"How many {things} does {same.lower()} have now?")
    return {"question": " ".join(story), "answer": str(total)}
