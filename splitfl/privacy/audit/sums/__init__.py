"""The audit of secure sums: what an owner can read of the others' text, once it has subtracted its own share."""
