def digits(response: str, row: dict) -> float:
    """Gives 1 to a reply of four digits, which is the longest that config.yaml allows."""
    return sum(letter in "0123456789" for letter in response) / 4
