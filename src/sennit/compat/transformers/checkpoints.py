"""The Trainer's `checkpoint-N` folders: the engine's checkpoint, and transformers' `trainer_state.json`."""

from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import rotate_checkpoints

from sennit.core.world import World
from sennit.errors import StorageError
from sennit.files.checkpoint.folder import list_checkpoints

STATE_FILE = "trainer_state.json"


def save_checkpoint(trainer: Any, world: World) -> None:
    args = trainer.args
    state = trainer.state
    folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
    if state.best_global_step == state.global_step:
        state.best_model_checkpoint = str(folder)
    state.stateful_callbacks = {type(callback).__name__: callback.state() for callback in _stateful(trainer)}
    trainer.engine.save(folder, extra={"scheduler": trainer.lr_scheduler.state_dict()}, keep=1)
    with world.together():
        if world.rank == 0:
            # This file comes last and whole, so a folder that has it can be resumed from.
            state.save_to_json(draft := folder / f".{STATE_FILE}")
            draft.replace(folder / STATE_FILE)
            rotate_checkpoints(args.output_dir, args.save_total_limit, state.best_model_checkpoint)


def load_checkpoint(trainer: Any, asked: Any, world: World) -> Any:
    """`asked` is a folder, or True for the newest. Returns the stored `TrainerState`."""
    with world.together():
        folder = _newest(Path(trainer.args.output_dir)) if asked is True else Path(asked)
        if not ((folder / STATE_FILE).is_file() and list_checkpoints(folder)):
            raise StorageError(
                f"{folder} is no checkpoint of Sennit's Trainer. If transformers wrote it, start a new run from its "
                "weights, with from_pretrained."
            )
        try:
            state = TrainerState.load_from_json(folder / STATE_FILE)
        except (ValueError, TypeError) as error:
            raise StorageError(
                f"{folder / STATE_FILE} is damaged ({error}). Resume from an older checkpoint."
            ) from None
    trainer.lr_scheduler.load_state_dict(trainer.engine.load(folder)["scheduler"])
    for callback in _stateful(trainer) if trainer.args.restore_callback_states_from_checkpoint else ():
        vars(callback).update(state.stateful_callbacks.get(type(callback).__name__, {}).get("attributes", {}))
    return state


def _newest(output: Path) -> Path:
    folders = {
        file.parent.name.removeprefix("checkpoint-"): file.parent for file in output.glob(f"checkpoint-*/{STATE_FILE}")
    }
    if not (steps := list(filter(str.isdecimal, folders))):
        raise StorageError(f"{output} has no checkpoint to resume from. Leave out resume_from_checkpoint.")
    return folders[max(steps, key=int)]


def _stateful(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, ExportableState)]
