from collections import Counter


def association(boxes):
    of_person = Counter(person for person, _ in boxes)
    of_track = Counter(track for _, track in boxes)
    pairs = Counter(box for box in boxes if None not in box)
    # The boxes of the person and those of the track both include the TPAs, which must count only once.
    scores = [tpa / (of_person[person] + of_track[track] - tpa) for (person, track), tpa in pairs.items()]
    return sum(score * tpa for score, tpa in zip(scores, pairs.values(), strict=True)) / max(pairs.total(), 1)
