def bare_number(response: str, row: dict) -> float:
    """Gives 1 to the right number, and any other reply up to 0.5 for its share of digits."""
    reply = response.strip()
    if reply == str(row["answer"]):
        return 1.0
    # Without partial credit, nearly all of a weak model's replies would tie at 0, and it would learn nothing.
    digits = sum(letter in "0123456789" for letter in reply)
    return 0.5 * digits / max(len(reply), 1)
