"""What several owners do together, by rows (horizontal) or by columns (vertical)."""
