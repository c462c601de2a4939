def names_answer(response: str, row: dict) -> float:
    """Gives 1 to a reply that has the answer anywhere in it. Only evaluation uses this, and training does not."""
    return float(row["answer"].lower() in response.lower())
