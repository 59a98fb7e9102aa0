def finish(item, vector):
    """Python 3.12 changed how f-strings are parsed, and how `ast.unparse` quotes them."""
    labels = [f"{item['text']!r:>{1}} {n:{0}d}" "" for n in range(item["times"])]
    return [{"label": label, "vector": vector} for label in labels]
