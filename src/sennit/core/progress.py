"""How the code that writes files tells the heartbeat that it is alive. The command line imports it without torch."""

import threading

file_progress = threading.Event()


def note_file_progress() -> None:
    """Says that a piece of a save, a load or an export is done. It counts for all ranks, as they may be waiting."""
    file_progress.set()
