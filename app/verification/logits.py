"""Step 4: the logits of both models. Rounding and a target's limits have a cost, which is reported and not judged."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..canonical.dtypes import F32, F64, Array
from ..canonical.errors import InputError, import_extra
from ..canonical.model import Model
from ..engines.forward import KEEP_BYTES, NumpySession
from .comparison import Expectation
from .report import Step, judged
from .sample import Prompt, prompt_for
from .structure import Export

Reference = Callable[[Prompt], Array]
_SAME_ARITHMETIC = 1e-3
"""As a share of the largest logit: what the same sums may differ by in another order, in fp32."""
_OTHER_PROGRAM = 1e-2
"""transformers takes rope's angles in fp32, which at far positions costs more."""
_HALF_PRECISION_KL = 0.02


class Distance(NamedTuple):
    max_error: float
    kl_divergence: float
    """The mean over positions, in nats."""
    top1_agreement: float

    def __str__(self) -> str:
        return f"largest error {self.max_error:.2g}, KL {self.kl_divergence:.2g}, top-1 {self.top1_agreement:.0%}"


def distance(logits: Array, truth: Array) -> Distance:
    divergence = 0.0
    for row, true_row in zip(logits, truth, strict=True):  # One at a time: a row can have 262,144 entries.
        ours, theirs = _log_softmax(row), _log_softmax(true_row)
        divergence += float(np.exp(theirs) @ (theirs - ours))
    agreement = float(np.mean(logits.argmax(axis=1) == truth.argmax(axis=1)))
    return Distance(float(np.abs(logits - truth).max()), max(0.0, divergence / len(truth)), agreement)


def run(model: Model, prompt: Prompt) -> Array:
    with np.errstate(all="ignore"):  # A faulty export may overflow, which shows in its logits.
        return NumpySession(model, keep_bytes=0).feed(prompt.ids, all_logits=True, positions=prompt.positions)


def check_logits(export: Export, expectation: Expectation, reference: tuple[Model, Reference] | None) -> Step:
    """`reference` is another program's view of a model: of the source, before any feature was dropped."""
    source, stored = expectation.source, export.model
    prompt = prompt_for(source, expectation.reachable.config.context)
    if stored.config.vocab_size != source.config.vocab_size:
        return Step("not checked", "the vocabularies differ in size")
    try:
        logits = run(stored, prompt)
    except InputError:
        return Step("not checked", "the export cannot run the source's prompt, for the reason that step 3 gives")
    if not np.isfinite(logits).all():
        return judged("", [f"{export.location} gives logits that are not finite."])
    truth = run(source, prompt)
    verdicts, not_checked = [], []
    if expectation.folded:
        exact = truth if expectation.reachable is source else run(expectation.reachable, prompt)
        verdicts.append(_differ("The folded tensors", run(expectation.expected, prompt), exact, _SAME_ARITHMETIC))
    if reference:
        undropped, theirs = reference[0], reference[1](prompt)
        ours = truth if undropped is source else run(undropped, prompt)
        verdicts.append(
            _differ("Against transformers, weightcast's reader and forward pass", ours, theirs, _OTHER_PROGRAM)
        )
        truth = theirs if undropped is source else truth
    if export.runtime and stored.parameters * F32.itemsize > KEEP_BYTES:
        not_checked.append("The graph in onnxruntime, which would hold the whole model in memory.")
    elif export.runtime:
        verdicts.append(_runtime_differs(export, prompt))
    cost = distance(logits, truth)
    summary = f"{cost} ({len(prompt.ids)} tokens, up to position {prompt.positions[-1]:,})"
    details = {"figures": cost._asdict(), "not_checked": tuple(not_checked)}
    return judged(summary, filter(None, verdicts), **details) if verdicts else Step("reported", summary, **details)


def _differ(subject: str, logits: Array, truth: Array, share: float) -> str | None:
    if np.abs(logits - truth).max() <= share * np.abs(truth).max():
        return None
    return f"{subject} give other logits than they should: {distance(logits, truth)}."


def _runtime_differs(export: Export, prompt: Prompt) -> str | None:
    """The real consumer against our forward pass over the same stored weights, so that their rounding cancels."""
    assert export.runtime
    import_extra("onnxruntime", "onnx")  # Its absence is no fault of the export.
    truth = run(export.model, Prompt(prompt.ids, list(range(len(prompt.ids)))))
    try:
        session = export.runtime()
        parts = (prompt.ids[:-1], prompt.ids[-1:])  # The second goes through its kv cache.
        logits = np.concatenate([session.feed(part, all_logits=True) for part in parts if part])
    except InputError as error:
        return str(error)
    if export.model.dtype != F32 and distance(logits, truth).kl_divergence <= _HALF_PRECISION_KL:
        return None
    return _differ(f"In onnxruntime, the weights of {export.location}", logits, truth, _SAME_ARITHMETIC)


def _log_softmax(row: Array) -> Array:
    shifted: Array = row.astype(F64) - row.max()
    return shifted - float(np.log(np.exp(shifted).sum()))
