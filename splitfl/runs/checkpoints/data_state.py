"""A party's data state: what its checkpoints say of the rows that it reads, and of how it reads them."""

DataState = dict[str, str]
