"""Marks that say whether an answer is to be learnt: a record's label, and a message's weight."""

from splitfl.core.errors import InputError
from splitfl.data.text.messages import Message
from splitfl.data.text.records import Chat

LABELS = ("label", "kto_tag")
# A message's keys, each with the value that leaves the message out of the loss.
MESSAGE_FLAGS = {
    **dict.fromkeys(("weight", "loss_weight", "loss", "loss_mask", "label", "learn"), False),
    **dict.fromkeys(("train", "training", "trainable", "train_on_turn"), False),
    "masked": True,
}
_SPELLINGS = {
    **dict.fromkeys(("true", "yes", "t", "y", "1", "1.0", "1,0", "1.00", "1,00"), True),
    **dict.fromkeys(("false", "no", "f", "n", "0", "0.0", "0,0", "0.00", "0,00"), False),
}


def truth(cell: object) -> bool | None:
    """None for a cell that says neither."""
    return _SPELLINGS.get(str(cell).strip().lower())


def with_weights(chat: Chat) -> Chat:
    """Each answer that is marked as not to be learnt gets `weight: 0`."""
    return chat._replace(messages=[one | {"weight": 0} if _is_unwanted(one) else one for one in chat.messages])


def check_flags(chat: Chat) -> None:
    for message in chat.messages:
        for key, value in _flags(message).items():
            if truth(value) is None:
                raise InputError(
                    f'{chat.place}: an answer has "{key}": {value!r:.40}, but an answer is either learnt or left out;'
                    " write true or false there, or remove the key"
                )


def _is_unwanted(message: Message) -> bool:
    return any(truth(value) is MESSAGE_FLAGS[key] for key, value in _flags(message).items())


def _flags(message: Message) -> dict[str, object]:
    if message["role"] != "assistant":
        return {}
    return {key: value for key, value in message.items() if key in MESSAGE_FLAGS and value != ""}
