"""What a confidential VM proves of itself, and how an owner checks it."""
