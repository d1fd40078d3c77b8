"""What an export holds besides the decoder: pooling, draft layers, and the towers' file."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...canonical.model import DraftLayer
from ...common.coded import Coded
from ...common.errors import listing
from ...runtime_formats.gguf.layout import draft_name, projector_name
from ...runtime_formats.gguf.writer import Value, gguf_files
from ...runtime_formats.plan import OutputFile, Plan
from ...tensors.tensor import Tensor
from ..drafts import drafts_of
from ..other_parts import draft_names, names_beside, tower_names
from ..schemes import RoundingOptions
from .draft import IN_A_FILE_OF_THEIR_OWN, IN_THE_MODELS_FILE, NEVER_RUN, draft_keys, draft_tensors
from .fit import Fit
from .pooling import pooling_entries, pooling_note
from .projector import projector_of

_LEFT_OUT = "text-model-only"


@dataclass
class OtherParts:
    keys: dict[str, Value] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """With `keys`, what the model's own file gains."""
    projector: OutputFile | None = None
    draft: OutputFile | None = None
    command: list[str] = field(default_factory=lambda: ["llama-cli"])
    notes: list[str] = field(default_factory=list)
    left_out: list[str] | None = None
    """The stored tensors that are still not written. None if the reader's warning about them holds as it is."""

    def added_to(self, plan: Plan) -> Plan:
        """`plan` has the model's own files, with `keys` and `tensors` in them."""
        plan = replace(plan, files=[*plan.files, *filter(None, (self.projector, self.draft))])
        if self.left_out is not None:
            plan = replace(plan, settled=(*plan.settled, _LEFT_OUT))
        if self.left_out:
            message = f"{len(self.left_out)} tensors are left out: {listing(self.left_out, 2)}. `export hf` keeps them."
            plan = replace(plan, warnings=[*plan.warnings, Coded(_LEFT_OUT, message)])
        return replace(plan, notes=[*plan.notes, *self.notes])

    def usage(self, path: str) -> list[str]:
        program, *flags = self.command
        for flag, file in {"--mmproj": self.projector, "--model-draft": self.draft}.items():
            if file:
                flags += [flag, os.path.join(os.path.dirname(path), file.name)]
        return [shlex.join([program, "-m", path, *flags])]


def other_parts(
    found: Fit, options: RoundingOptions, keys: Mapping[str, Value], stem: str, engine: str | None
) -> OtherParts:
    """`keys` are those of the model's own file, whose name starts with `stem`."""
    parts, model, architecture = OtherParts(), found.model, found.architecture.name
    written: set[str] = set()
    if model.pooling:
        parts.keys, parts.tensors = pooling_entries(model.pooling, architecture)
        parts.command = ["llama-server", "--embeddings" if model.pooling.classifier is None else "--reranking"]
        parts.notes.append(pooling_note(model.pooling))
    drafts = drafts_of(model)
    if reason := _why_no_drafts(found, drafts, engine):
        if drafts or draft_names(model):
            parts.notes.append(f"The draft layers are left out, as {reason}. The model's text is the same.")
    else:
        changed, tensors = draft_keys(drafts, found), draft_tensors(drafts, found, options)
        if architecture in IN_THE_MODELS_FILE:
            parts.keys, parts.tensors = changed, tensors
        else:
            (parts.draft,) = gguf_files(draft_name(stem), {**keys, **changed}, tensors)
        if architecture not in NEVER_RUN:
            parts.command += ["--spec-type", "draft-mtp"]
        written.update(draft_names(model))
        parts.left_out = []
    if options.modalities != "text" and (projector := projector_of(model)):
        tensors = projector.rounded(options.dtype_for(model))
        (parts.projector,) = gguf_files(projector_name(stem), projector.keys, tensors)
        parts.notes += projector.notes
        written.update(tower_names(model))
    if written:
        parts.left_out = [name for name in names_beside(model) if name not in written]
    return parts


def _why_no_drafts(found: Fit, drafts: Sequence[DraftLayer], engine: str | None) -> str | None:
    if found.model.pooling:
        return "this model generates no text"
    if engine == "ollama":
        return "Ollama does not draft with them"
    if found.architecture.name not in (*IN_THE_MODELS_FILE, *IN_A_FILE_OF_THEIR_OWN):
        return f"llama.cpp has no place for them in a {found.architecture.name} model"
    return None if drafts else "they are not in the form that this family publishes"
