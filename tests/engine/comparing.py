"""Measures how far apart the answers of engines and of Transformers lie."""

from types import SimpleNamespace

import numpy as np
import torch

ALLOWED = 2.5
"""Times the distance between Transformers in the model's own type and in float32."""


def distance(answers, others):
    """The mean over the figures that both reached by the same tokens."""
    differences = []
    for one, other in zip(answers, others, strict=True):
        agreed = np.cumprod(np.equal(one.tokens, other.tokens)).sum()
        places = [place for place in one.figures.keys() & other.figures.keys() if place[0] < agreed]
        assert places, "the answers have nothing in common"
        differences += [one.figures[place] - other.figures[place] for place in places]
    return np.abs(differences).mean()


def of_transformers(family, folder, batches, answers, **variant):
    """The figures of these answers, as Transformers gives them for the same tokens."""
    model, requests = family.load(folder, **variant), [request for batch in batches for request in batch]
    theirs = []
    for request, answer in zip(requests, answers, strict=True):
        with torch.no_grad():
            table = family.table(model, request, answer.tokens).numpy()
        theirs.append(SimpleNamespace(tokens=answer.tokens, figures={place: table[place] for place in answer.figures}))
    return theirs


def assert_agrees(family, folder, batches, answers, others=None):
    """With `others`, or else with Transformers. Also proves that a missing feature would have been noticed."""
    exact = of_transformers(family, folder, batches, answers)
    allowed = ALLOWED * distance(exact, of_transformers(family, folder, batches, answers, dtype=family.dtype))
    apart = distance(answers, others or exact)
    print(
        f"{family.architecture}: {apart:.5f} apart, {distance(answers, exact):.5f} from float32, {allowed:.5f} allowed"
    )
    assert apart <= allowed
    # Decode steps are few beside the prompts' tokens, so the mean could hide them.
    for answer, other in zip(answers, others or exact, strict=True):
        assert distance([answer], [other]) <= 3 * allowed
    for feature in family.needs:
        missing = distance(exact, of_transformers(family, folder, batches, answers, without=feature))
        print(f"without {feature}: {missing:.5f}")
        assert missing > 3 * allowed, f"this model hardly depends on its {feature}"
