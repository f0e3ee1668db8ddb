"""Reads the marks with which data sets say that a row or a turn is not to be learned."""

from typing import Any

from sennit.data.messages import Message
from sennit.data.values import plain
from sennit.errors import DataError

TRAINS = ("training", "train", "trainable", "loss", "loss_mask", "step_loss_mask")
"""Axolotl's, ms-swift's and slime's, among others."""
IS_GOOD = ("label", "kto_tag")
"""KTO's, as TRL and LLaMA-Factory name it."""
BY_CHARACTER = ("train_detail", "training_detail", "loss_scale")
WORDS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


def take_row_mark(others: dict[str, Any], where: str, is_chat: bool) -> str | None:
    """Takes the marks out of a row's unused columns. Returns the name of one that rules the row out."""
    ruled_out_by = None
    for key, value in list(others.items()):
        name = plain(key)
        says = WORDS.get(plain(value))
        if says is None or name not in (*TRAINS, "weight", *IS_GOOD * is_chat):
            continue
        if name == "label" and plain(value) in ("0", "0.0"):
            raise DataError(
                f"{where} has the label 0, which may mark a bad answer or be a class. Write false for a bad answer, "
                "or rename the column."
            )
        del others[key]
        ruled_out_by = ruled_out_by or (None if says else name)
    return ruled_out_by


def with_turn_mark(message: Message, where: str) -> Message:
    """An answer that is marked as not for training gets the weight 0."""
    if message["role"] != "assistant":
        return message
    for key in BY_CHARACTER:
        if key in message:
            raise DataError(
                f"{where} has {key!r}, which weighs parts of an answer, and an answer is learned whole or not at all. "
                'Take it out, or give the message "weight": 0.'
            )
    marks = {key: WORDS.get(plain(message[key])) for key in (*TRAINS, *IS_GOOD) if key in message}
    for key, says in marks.items():
        if says is None and key in TRAINS:
            raise DataError(f"{where} has {key}={str(message[key])[:40]!r}. Use true or false.")
    rest = {key: value for key, value in message.items() if marks.get(key) is None}
    return rest | {"weight": 0} if False in marks.values() else rest
