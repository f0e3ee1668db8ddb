"""Puts a Slurm job back into the queue when it is warned, with SIGUSR1, that its time is nearly up."""

import logging
import os
import signal
import subprocess
import threading

log = logging.getLogger("sennit")
SECONDS_TO_ANSWER = 60


def requeue() -> None:
    """Slurm then ends the job, and later starts its script again. Outside Slurm it does nothing."""
    if job := os.environ.get("SLURM_JOB_ID"):
        print(f"Slurm job {job} goes back into the queue.", flush=True)
        try:
            subprocess.run(["scontrol", "requeue", job], check=True, timeout=SECONDS_TO_ANSWER)
        except (OSError, subprocess.SubprocessError) as error:
            log.warning("The job could not be requeued (%s). Submit it again, and it resumes.", error)


def was_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def requeue_at_warning() -> None:
    """For the time before the first step, which can be long. There is nothing to save yet."""
    if "SLURM_JOB_ID" in os.environ and threading.current_thread() is threading.main_thread():
        leads = os.environ.get("RANK", "0") == "0"
        signal.signal(signal.SIGUSR1, lambda *_: requeue() if leads else None)
