def answering(kinds, owners, scores):
    best = {owners[query]: query for query, kind in enumerate(kinds) if kind == "track"}
    for query, kind in enumerate(kinds):
        if kind == "shadow" and scores[query] > scores[best[owners[query]]]:
            best[owners[query]] = query
    return [best[track] for track in sorted(best)]
