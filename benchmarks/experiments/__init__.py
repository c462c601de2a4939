"""Learning experiments that fit on two cores."""
