"""A party's loop, and its flow of micro-batches."""
