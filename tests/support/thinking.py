"""Stand-ins for traces that think, and for steps with labelled roles."""

import numpy as np
import pandas as pd

ROLES = ("Read", "Analyze", "Implement", "Explore", "Verify")
_SENTENCES = {
    "Read": "The problem says that John has {} apples.",
    "Analyze": "So the number eaten must be {}.",
    "Implement": "Subtract the number: {} - 2.",
    "Explore": "Maybe the answer is {} instead?",
    "Verify": "Check that {} is the final answer.",
}


def sticky(rng, size, kinds):
    """Labels that come in runs, as roles and reasoning states do."""
    return rng.integers(kinds, size=size)[np.cumsum(rng.random(size) < 0.3).clip(max=size - 1)]


def labelled_table(rng, effect=0.0):
    """38 traces of unequal size. Roles differ in length, and energy follows length, its trace and its run.

    At equal length, only Verify has more energy, by the share `effect`.
    """
    sizes = rng.geometric(1 / 30, 38) + 10
    trace, count = np.repeat(range(38), sizes), sizes.sum()
    role = sticky(rng, count, len(ROLES))
    tokens = 4 + rng.poisson(rng.gamma(4, 2 + role))
    energy = np.sqrt(tokens) + rng.normal(0, 0.3, 38)[trace] + 0.1 * sticky(rng, count, 5)
    energy = (energy + rng.normal(0, 0.3, count)) * (1 + effect * (role == ROLES.index("Verify")))
    steps = {"id": trace, "problem_id": trace, "role": np.take(ROLES, role), "n_tokens": tokens}
    return pd.DataFrame(steps).assign(energy=energy, step=lambda table: table.groupby("id").cumcount() + 1)


def _sentences(rng, count):
    roles = np.take(ROLES, sticky(rng, count, len(ROLES))).tolist()
    return roles, [_SENTENCES[role].format(rng.integers(10 ** rng.integers(1, 9))) for role in roles]


def rows_with_roles(n):
    """A file to score."""
    rng = np.random.default_rng(0)
    traces = [_sentences(rng, 20) for _ in range(n)]
    return [{"question": f"{at}?", "steps": s, "step_roles": r} for at, (r, s) in enumerate(traces)]


def write_for_the_model(monkeypatch, cut_off=0):
    """Make every model answer in steps, or think and then answer. The first `cut_off` never stop thinking."""

    def decode(lm, job):
        while job.queue:
            request = job.queue.popleft()
            rng, is_cut = np.random.default_rng(request.stream), False
            if "Step 1:" in lm.decode(request.prompt):
                lines = [f"Step {at}: {text}" for at, text in enumerate(_sentences(rng, 4)[1], 1)]
                text = "\n".join([*lines, "The final answer is: 5"])
            elif is_cut := request.row < cut_off:
                text = "<think>\n" + "\n\n".join(_sentences(rng, request.limit)[1])
            else:
                thought, said = ("\n\n".join(_sentences(rng, count)[1]) for count in (12, 4))
                text = f"<think>\n{thought}\n</think>\n{said}\nThe final answer is: 7"
            job.on_finish(request, lm.encode(text)[: request.limit if is_cut else None], None)

    monkeypatch.setattr("sare_utils.model.engine.decode", decode)
