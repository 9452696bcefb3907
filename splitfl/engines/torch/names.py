"""The job's name for a weight of a network."""


def plain_name(name: str) -> str:
    """Without what peft adds to it."""
    return name.replace(".base_layer.", ".").replace(".default.", ".")
