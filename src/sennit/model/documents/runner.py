"""Makes a stock model run document by document, for the passes that ask for it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from sennit.core.replay import is_replaying, remembered
from sennit.model.documents.attention import BY_DOCUMENT, AttentionSwitch
from sennit.model.documents.documents import Documents, running
from sennit.model.documents.mixers import Mixer
from sennit.model.patches import Forward, Patch, around_forward
from sennit.model.structure import find_blocks


class DocumentRunner:
    def __init__(self, model: nn.Module, mixers: Mapping[str, Mixer], switch: AttentionSwitch | None = None) -> None:
        """`mixers` are by path. TP gives some modules configs of their own, so an engine makes its `switch` first."""
        self._switch = switch or AttentionSwitch(model)
        self._documents: Documents | None = None
        for block in find_blocks(model):
            around_forward(block, Patch.DOCUMENTS, self._run_block)
        for path, mixer in mixers.items():
            around_forward(model.get_submodule(path), Patch.DOCUMENTS, self._run_mixer, mixer)

    @contextmanager
    def running(self, documents: Documents) -> Iterator[None]:
        token = running.set(documents)
        outer = self._documents
        self._documents = documents
        try:
            with self._switch.to(BY_DOCUMENT):
                yield
        finally:
            running.reset(token)
            self._documents = outer

    def _run_block(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Under activation checkpointing a block runs again long after its pass, and between those of others."""
        documents = remembered(lambda: self._documents)
        with self.running(documents) if documents and is_replaying() else nullcontext():
            return forward(*args, **kwargs)

    def _run_mixer(self, mixer: Mixer, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._documents is None:
            return forward(*args, **kwargs)
        with self._switch.to(None):
            return mixer.run(self._documents, forward, args, kwargs)
