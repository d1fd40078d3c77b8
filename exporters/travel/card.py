"""The model card and the licences in a source's folder, for a target that holds them inside a file."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

from ...canonical.card import Card
from ...canonical.model import Model
from ...common.coded import Coded
from ...common.errors import InputError
from .folder import files_below, visible_names
from .kinds import is_licence
from .links import Links

_MOST_BYTES = 1 << 20
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_ON_THE_HUB = re.compile(r"hf://([^/@]+/[^/@]+|[^/@]+)")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def card_of(model: Model, warnings: list[str]) -> Card:
    """The model's own card, completed from its README.md, its licence and its address on the hub."""
    try:
        return _completed(model)
    except InputError as error:  # As for a file that an offline cache lacks. The model is whole without it.
        warnings.append(Coded("card-unread", f"The export is without the model's licence and base models. {error}"))
        return _completed(replace(model, folder=None))


def _completed(model: Model) -> Card:
    own, stated = model.card, _front_matter(model)
    name = own.name or _first(stated.get("model_name"))
    bases = own.base_models or tuple(_texts(stated.get("base_model")))
    if repository := _ON_THE_HUB.match(model.origin.source or ""):
        name = name or repository[1].rpartition("/")[2]
        bases = (repository[1],)
    card = replace(
        own,
        name="" if model.origin.loras else _last_part(name),  # With an adapter it is another model.
        licence=own.licence or ", ".join(_texts(stated.get("license"))),
        licence_name=own.licence_name or _first(stated.get("license_name")),
        licence_link=own.licence_link or _first(stated.get("license_link")),
        base_models=tuple(base if _HUB_ID.fullmatch(base) else _last_part(base) for base in bases),
    )
    if not card.licence_link.startswith(("http://", "https://")):  # It names a file that stays behind.
        card = replace(card, licence_link="")
    if not (card.licence or card.licence_name) and (texts := licence_texts(model)):
        card = replace(card, licence_name=texts[0].strip("#\n\t ").partition("\n")[0][:200].rstrip())
    return card


def licence_texts(model: Model) -> list[str]:
    """Those of the files that an output folder would get, the licence itself first. A PDF has no text."""
    if model.folder is None:
        return []
    paths = files_below(model.folder, filter(is_licence, visible_names(model.folder)))
    texts = (_text_of(model, path) for path in sorted(paths, key=lambda path: ("licen" not in path.lower(), path)))
    return [text for text in texts if text.strip() and not text.startswith("%PDF") and "\0" not in text]


def _front_matter(model: Model) -> dict[str, Any]:
    has_card = model.folder is not None and (model.folder / "README.md").is_file()
    if has_card and (found := _FRONT_MATTER.match(_text_of(model, "README.md"))):
        import yaml

        with suppress(yaml.YAMLError, RecursionError):  # The hub, too, shows such a card without its facts.
            if isinstance(stated := yaml.load(found[1], yaml.BaseLoader), dict):
                return stated
    return {}


def _text_of(model: Model, path: str) -> str:
    """Empty for a link out of the source, which is not followed."""
    if Links(model, model.folder, None).target_of(path):
        return ""
    file = (model.folder / path).open()
    if file.size > _MOST_BYTES and is_licence(path):
        raise InputError(f"{model.folder / path} is too long for a licence, at over 1 MB. Give it another name.")
    data = bytes(file.read(0, min(file.size, _MOST_BYTES)))
    return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), errors="replace"))


def _texts(value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, str) and each.isprintable() and each not in ("", "null", "~")]


def _first(value: object) -> str:
    return next(iter(_texts(value)), "")


def _last_part(path: str) -> str:
    """Trainers note the folder that they loaded, which may show the user's name."""
    return PureWindowsPath(path).name
