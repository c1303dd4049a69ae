"""The cell that checks an assignment passes its solution, and fails the blank and the usual mistakes."""

from pathlib import Path

import nbformat
import pytest

GUIDES = Path(__file__).parents[1] / "nbs/guides"
CELLS = [cell for cell in nbformat.read(GUIDES / "09_assignments.ipynb", 4).cells if cell.cell_type == "code"]
BLANKS, CHECKS = (
    [cell.source for cell in CELLS if tag in cell.metadata.get("tags", [])] for tag in ("answer", "check")
)
SOLUTIONS = [path.read_text(encoding="utf-8") for path in sorted(GUIDES.glob("solutions/*.py"))]

MISTAKES = {  # the assignment, a piece of its solution, and what a student might write instead
    "TPAs counted twice": (1, " - tpa)", ")"),
    "misses left out": (1, "for person, _ in boxes", "for person, track in boxes if track is not None"),
    "false boxes left out": (1, "for _, track in boxes", "for person, track in boxes if person is not None"),
    "id 0 taken for None": (1, "None not in box", "all(box)"),
    "each pair of ids counted once": (1, "    return sum(", "    return sum(scores) / max(len(scores), 1)\n    ("),
    "values at the cells' corners": (2, " - 0.5", ""),
    "x and y swapped": (2, "x, y =", "y, x ="),
    "only square maps": (2, "[width, height]", "[height, width]"),
    "the border repeated": (2, "x[:, None]", "x.clamp(0, width - 1)[:, None]"),
    "weights normalised": (2, '", weights,', '", weights / weights.sum(),'),
    "no gradient for the points": (2, "(points *", "(points.detach() *"),
    "mask transposed": (3, "return mask", "return mask.T"),
    "mask inverted": (3, "return mask", "return ~mask"),
    "mask of numbers": (3, "return mask", "return mask.float()"),
    "groups see one another": (3, "mask[own, own]", "mask[own, :noisy]"),
    "groups interleaved": (3, "group * size, (group + 1) * size", "group, noisy, groups"),
    "no measurement noise": (4, " + R", ""),
    "only the noise's diagonal": (4, " + R", " + np.diag(np.diag(R))"),
    "division for the inverse": (4, "np.linalg.inv(", "np.reciprocal("),
    "covariance unchanged": (4, " - gain @ H @ P", ""),
    "mean changed in place": (4, "m + gain @ (z - H @ m)", "np.add(m, gain @ (z - H @ m), out=m)"),
    "ties to the shadow": (5, " > ", " >= "),
    "the shadow always wins": (5, " and scores[query] > scores[best[owners[query]]]", ""),
    "in the order of the queries": (5, "sorted(best)", "best"),
}


def hand_in(number, answer):
    "Run what a student would: the first cell, the answer and its check."
    names = {}
    for source in CELLS[0].source, answer, CHECKS[number - 1]:
        exec(source, names)


@pytest.mark.parametrize("number", range(1, 6))
def test_the_solution_passes_and_the_blank_fails(number):
    hand_in(number, SOLUTIONS[number - 1])
    with pytest.raises(NotImplementedError):
        hand_in(number, BLANKS[number - 1])


@pytest.mark.parametrize(("number", "right", "wrong"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_fails_with_a_hint(number, right, wrong):
    assert SOLUTIONS[number - 1].count(right) == 1
    with pytest.raises(AssertionError, match=r"\w+ \w+"):
        hand_in(number, SOLUTIONS[number - 1].replace(right, wrong))
