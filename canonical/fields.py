"""The parsers of option values, under the name by which plug-ins import them."""

from ..common.fields import Fields, boolean, count, integer, list_of, number, text

__all__ = ["Fields", "boolean", "count", "integer", "list_of", "number", "text"]
