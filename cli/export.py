"""`weightcast export TARGET`: a subcommand for each exporter, with flags made from its options."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import click

from ..app import registry
from ..app.exporting import ExportReport, export
from ..exporters.base import AnyExporter, flag_of
from .flags import drop_flag, dry_run_flag, job_flags, parse_pairs, quality_flags, source_flags, strict_flags
from .printing import human_bytes, print_json, say, show, warn
from .progress import progress_display

_PLACES = (
    "SOURCE is a folder, a file, a Hugging Face id (org/name[@revision]) or URL, s3://BUCKET/KEY or "
    "oci://HOST/NAME:TAG."
    "\n\nOUT is a path, or one of those two kinds of address."
)
_METAVARS = {"size": "SIZE", "calibrate": "FILE", "imatrix": "FILE"}
"""By the last word of a flag."""


class _Targets(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*registry.targets(), *registry.ADAPTER_TARGETS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        return _command_for(registry.exporter(cmd_name))


@click.group("export", cls=_Targets, subcommand_metavar="TARGET SOURCE OUT")
def command() -> None:
    """Write a model for a target. See `weightcast export TARGET --help`."""


def _command_for(exporter: AnyExporter) -> click.Command:
    @click.command(
        exporter.name,
        help=f"{exporter.summary}\n\n{_PLACES}",
        short_help=exporter.summary,
        epilog="\n  ".join(["\b\nExamples:", *exporter.examples]) if exporter.examples else None,
        params=[_flag(field) for field in dataclasses.fields(exporter.options)],
    )
    @click.argument("source")
    @click.argument("out", metavar=f"OUT{exporter.suffix or '_DIR'}")
    @source_flags
    @drop_flag
    @click.option("--verify", is_flag=True, help="Prove the export against the source before publishing it.")
    @quality_flags
    @strict_flags
    @click.option("--sha256", is_flag=True, help="Record each file's SHA-256 in the manifest.")
    @click.option(
        "--label",
        metavar="KEY=VALUE",
        multiple=True,
        callback=parse_pairs,
        help="Record a fact of your own in the manifest.",
    )
    @dry_run_flag
    @click.option("--force", is_flag=True, help="Replace an earlier export, once the new one is whole.")
    @click.option("--stream", is_flag=True, help="Read a hub model by ranges instead of downloading it.")
    @click.option("--oci-format", metavar="{image,modelpack}", help="For oci://: a plain image, or a ModelPack.")
    @click.option("--oci-base", metavar="IMAGE", help="For oci://: put the model on this image.")
    @click.option("--oci-platform", metavar="OS/ARCH", help="For oci://. Default: linux/amd64.")
    @job_flags
    def run(source: str, out: str, as_json: bool, quiet: bool, **arguments: Any) -> None:
        with progress_display(quiet) as progress:
            report = export(source, out, exporter.name, progress=progress, **arguments)
        print_report(report, quiet=quiet or as_json)
        if as_json:
            print_json(report.to_dict())

    return run


def _flag(field: dataclasses.Field[Any]) -> click.Option:
    """Values pass through as text: `export` checks them, as it does those of keywords and recipes."""
    name, choices = "--" + flag_of(field).replace("_", "-"), field.metadata["choices"]
    if isinstance(field.default, bool):
        return click.Option([name], is_flag=True, help=field.metadata["help"])
    if field.default == ():
        return click.Option([name], multiple=True, metavar="GLOB", help=field.metadata["help"])
    metavar = "{" + ",".join(choices) + "}" if choices else _METAVARS.get(name.rpartition("-")[2], "N")
    return click.Option([name], metavar=metavar, help=field.metadata["help"])


def print_report(report: ExportReport, quiet: bool = False) -> None:
    warn(report.warnings)
    if quiet:
        return
    for note in report.notes:
        say(f"note: {note}")
    scheme = report.options.get("quant")
    stored_as = report.options.get("dtype") if scheme in (None, "none") else scheme
    what = f"{report.output} ({', '.join(filter(None, [human_bytes(report.size), stored_as]))})"
    if report.digest:
        show(f"Digest: {report.digest}")
    if report.figures:
        show(_cost(report.figures))
    if report.status == "skipped":
        show(f"{what} is up to date{', and verified' if report.verified else ''}.")
    elif report.status == "planned":
        show(f"Would write {what}:")
        for file in report.files:
            show(f"  {human_bytes(file.size):>9}  {file.name}")
    else:
        wrote = f"Wrote {'and verified ' if report.verified else ''}{what} in {report.seconds:.1f} s."
        show(f"{wrote} Use it with:" if report.usage else wrote)
        for line in report.usage:
            show(f"  {line}")


def _cost(figures: Mapping[str, float]) -> str:
    """What verification measured, as one line."""
    parts = []
    if "kl_divergence" in figures:
        parts.append(f"KL {figures['kl_divergence']:.3g}")
    parts.append(f"top-1 {figures['top1_agreement']:.1%}")
    if "perplexity_before" in figures and "perplexity_after" in figures:
        before, after = figures["perplexity_before"], figures["perplexity_after"]
        parts.append(f"perplexity {before:.5g} to {after:.5g} on {figures['tokens']:,} tokens")
    return f"Against the source: {', '.join(parts)}."
