from dataclasses import dataclass, replace

import weightcast
from weightcast.canonical.fields import count
from weightcast.exporters.base import Exporter, Options, option
from weightcast.readers.base import Reader
from weightcast.runtime_formats.plan import OutputFile, Plan


@dataclass(frozen=True)
class RowOptions(Options):
    rows: int = option(1, "How many rows of the embedding.", kind=count)


def plan(model, options, name):
    rows = model["embed.weight"][: options.rows].astype(options.dtype_for(model))
    return Plan([OutputFile(name, [b"ROWS", rows])], usage=lambda path: [f"od {path}"])


def read(location, overrides):
    return replace(weightcast.load(location.read_bytes().decode(), overrides=overrides), layout="pointer")


EXPORTER = Exporter("rows", "The first rows.", RowOptions, frozenset(), lambda model, options: (), plan, ".rows")
READER = Reader("pointer", lambda location: location.name.endswith(".pointer"), read)
