"""`compare`: run two models on the same text, and measure how far their predictions differ."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Any

from ..calibration.sample import HELD_OUT
from ..canonical.model import ByNameModel, DecoderModel, Model, Origin
from ..common.errors import InputError, UnsupportedError
from ..common.texts import Texts
from ..engines.forward.rounded import rounding_hooks
from ..storage.location import Location
from ..storage.resolve import locate
from ..verification.comparison import Comparison, shared_tokenizer
from ..verification.gate import checked_text
from ..verification.memory import needs_to_score
from ..verification.targets import recognised_target, rules_of
from ..verification.text_scoring import Run, score_text, sequences_to_score
from .loading import load, read_tokenizer
from .resources import Resources


def compare(
    a: Any,
    b: Any,
    *,
    text: Texts | None = None,
    tokenizer: Any = None,
    max_memory: int | str | None = None,
) -> Comparison:
    """Measure the KL divergence of B from A, their top-1 agreement and both perplexities.

    Args:
        a: The reference: an export, a model from `load`, or anything that `load` takes.
        b: The model to judge, in the same forms.
        text: A file or a list of texts to score. The default is a built-in text of prose and code.
        tokenizer: A tokenizer file, folder or object to use in place of the models'.
        max_memory: A size such as "1GB" to stay within, or else to refuse at once.
    """
    started = time.perf_counter()
    resources = Resources.of(None, max_memory, None)
    scored = checked_text(HELD_OUT if text is None else text, "--text")
    first, second = _runnable(a), _runnable(b)
    encoder = shared_tokenizer(first, second) if tokenizer is None else read_tokenizer(tokenizer)
    sequences = sequences_to_score(scored, encoder, min(first.config.context, second.config.context))
    needs = max(needs_to_score(model.config) for model in (first, second))
    threads = resources.threads_for(needs, "Comparing these models")
    score = score_text(sequences, Run(first, rounding_hooks(first)), Run(second, rounding_hooks(second)), threads)
    file = scored.source if text is not None and isinstance(scored.source, str) else None
    return Comparison(
        a=first.origin.source,
        b=second.origin.source,
        text=file,
        tokens=score.tokens,
        **score.distance._asdict(),
        perplexity_a=score.perplexities[0],
        perplexity_b=score.perplexities[1],
        warnings=tuple(dict.fromkeys([*first.warnings, *second.warnings])),
        seconds=round(time.perf_counter() - started, 3),
    )


def _runnable(given: Any) -> DecoderModel:
    model = given if isinstance(given, Model) else _opened(given)
    if isinstance(model, ByNameModel):
        raise UnsupportedError(
            f"weightcast cannot run {model.origin.source or 'this model'}, which it knows by name only. transformers "
            "can compare it with its export: `weightcast verify OUT --source SOURCE --reference transformers`."
        )
    return model.as_decoder()


def _opened(given: Any) -> Model:
    """An export that is no source, such as an ONNX folder, is opened as `verify` opens it."""
    try:
        return load(given)
    except InputError:
        if not isinstance(given, str | os.PathLike):
            raise
        location: Location = locate(given, stream=True)
        rules = rules_of(recognised_target(location))
        if rules is None or rules.open_as_stored is None:
            raise
    for dependency in rules.dependencies:
        dependency.require()
    return replace(rules.open_as_stored(location, None).model, origin=Origin(source=location.address))
