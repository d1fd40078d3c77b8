"""The files that Hugging Face keeps beside a vocabulary."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from ...canonical.tokenizer import Settings, build
from ...canonical.tokenizer.settings import ROLES
from ...common.errors import InputError
from ...common.fields import Fields, boolean, integer, list_of, text
from ...runtime_formats.text import read_as_utf8, read_fields, read_text
from ...storage.location import Location

_TEMPLATE = "chat_template.jinja"
_MORE_TEMPLATES = "additional_chat_templates"
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
_NOT_OBEYED = ("split_special_tokens", "do_lower_case")
_NAMES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.json", _TEMPLATE)


class Sidecars:
    def __init__(self, folder: Location) -> None:
        self.folder = folder

    @cached_property
    def config(self) -> Fields:
        return self.fields("tokenizer_config.json")

    def fields(self, name: str) -> Fields:
        """A JSON file of the folder. A missing one is empty."""
        file = self.folder / name
        return read_fields(file) if file.is_file() else Fields({}, str(file))

    def files(self) -> dict[str, bytes]:
        self.settings()  # What is damaged must be refused, not copied.
        names = [name for name in _NAMES if (self.folder / name).is_file()]
        return {name: read_as_utf8(self.folder / name) for name in [*names, *self._more_templates()]}

    def _more_templates(self) -> list[str]:
        names = (self.folder / _MORE_TEMPLATES).names() if _MORE_TEMPLATES in self.folder.names() else []
        return [f"{_MORE_TEMPLATES}/{name}" for name in names if name.endswith(".jinja")]

    def settings(self) -> Settings:
        return self._settings

    @cached_property
    def _settings(self) -> Settings:
        # transformers lets the older special_tokens_map.json win only beside a config of the same age.
        files = [self.config, self.fields("special_tokens_map.json")]
        files = files[::-1] if "added_tokens_decoder" in self.config else files
        roles = {
            role: file.get(f"{role}_token", _content, None)
            for file in files
            for role in ROLES
            if f"{role}_token" in file
        }
        return Settings(
            roles=roles,
            adds_bos=self.config.get("add_bos_token", boolean, None),
            chat_template=self._chat_template(),
            added=list({token["id"]: token for token in self._added(set(roles.values()))}.values()),
            named_tokens={name: token for file in files for name, token in _named_tokens(file)},
            leading_space=self.config.get("add_prefix_space", boolean, None),
            legacy=self.config.get("legacy", boolean, None),
            only_in_files=[key for key in _NOT_OBEYED if self.config.get(key, boolean, False)],
            named_templates=self._named_templates(),
            adds_eos=self.config.get("add_eos_token", boolean, None),
        )

    def _named_templates(self) -> dict[str, str]:
        """Files of their own replace those of the config."""
        files = [self.folder / name for name in self._more_templates()]
        found = {file.name.removesuffix(".jinja"): read_text(file) for file in files}
        found = found or self.config.get("chat_template", templates_by_name, {})
        return {name: template for name, template in found.items() if name != "default"}

    def _chat_template(self) -> str | None:
        if (file := self.folder / _TEMPLATE).is_file():
            return read_text(file)
        stated = self.config.get("chat_template", default_template, None)
        return stated or self.fields("chat_template.json").get("chat_template", default_template, None)

    def _added(self, special: set[str | None]) -> Iterator[dict[str, Any]]:
        listed = self.fields("added_tokens.json")
        for content in listed.values:
            yield build.added_token(listed.get(content, integer), content, content in special)
        added = self.config.section("added_tokens_decoder")
        for id in added.values:
            if not id.isdecimal() or len(id) > 15:
                raise InputError(f"{added.origin}: added_tokens_decoder has the id {id!r:.40}. Make it a number.")
            entry = added.section(id)
            token = build.added_token(int(id), entry.get("content", text), special=False)
            yield token | {key: entry.get(key, boolean, False) for key, flag in token.items() if flag is False}


def _named_tokens(file: Fields) -> Iterator[tuple[str, str | Sequence[str]]]:
    """Each key such as sep_token, on its own or in one of transformers' tables, and the list of unnamed ones."""
    tables = [file.section(key) for key in _TOKEN_LISTS if isinstance(file.raw(key), dict)]
    for table in (file, *tables):
        for key, value in table.values.items():
            if key.endswith("_token") and key.isidentifier() and isinstance(value, str | dict):
                yield key, table.get(key, _content)
    lists = [file.get(key, list_of(_content)) for key in _TOKEN_LISTS if isinstance(file.raw(key), list)]
    if unnamed := [token for each in lists for token in each]:
        yield "additional_special_tokens", unnamed


def templates_by_name(value: Any) -> dict[str, str]:
    """A chat template is text, or several under names, of which "default" is for plain chats."""
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = {str(entry.get("name")): entry.get("template") for entry in value}
    named = value if isinstance(value, dict) else {"default": value}
    return {name: text(template) for name, template in named.items() if template is not None}


def default_template(value: Any) -> str | None:
    return templates_by_name(value).get("default")


def _content(value: Any) -> str:
    return text(value.get("content") if isinstance(value, dict) else value)
