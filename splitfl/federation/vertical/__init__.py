"""How owners with different columns find the rows that they share, by private set intersection."""
