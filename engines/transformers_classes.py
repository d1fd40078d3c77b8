"""What all that runs a model in transformers shares. The caller imports that package, which is optional."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def class_of(transformers: Any, config: Mapping[str, Any]) -> Any:
    """The class that the config names, if that is no plain text generator and transformers has it for this type."""
    name = str((config.get("architectures") or [""])[0])
    found = getattr(transformers, name, None) if not name.endswith(("ForCausalLM", "LMHeadModel")) else None
    is_its_own = getattr(getattr(found, "config_class", None), "model_type", "") == config.get("model_type")
    return found if is_its_own else transformers.AutoModelForCausalLM


@contextmanager
def silenced(transformers: Any) -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
