"""Which engine runs what: the C++ engine a .yalm file, ONNX Runtime an ONNX folder, and numpy everything else."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from ..canonical.tokenizer import Tokenizer
from ..common.coded import Coded
from ..common.errors import InputError
from ..engines.native import NativeSession, available_kernels
from ..engines.session import Session
from .generate import Runner


def open_runner(source: str, tokenizer: str | None = None, threads: int | None = None) -> Runner:
    path = Path(source).expanduser()
    is_yalm = path.suffix == ".yalm" and path.is_file()
    if is_yalm and available_kernels():
        return _native(path, tokenizer, threads)
    if (path / "model.onnx").is_file() and not any(path.glob("*.safetensors")):
        return _onnx(path, tokenizer, threads)
    from ..app.loading import load
    from ..engines.forward import NumpySession

    model = load(source, tokenizer=tokenizer).as_decoder()
    if model.pooling:
        raise InputError(f"{source} is {model.pooling.task}, not a text generator.")
    warnings = list(model.warnings)
    if is_yalm:
        warnings.append(
            Coded(
                "engine-not-built",
                "The C++ engine was not built, so numpy runs this, slowly. Reinstall with a C++20 compiler.",
            )
        )
    found = model.require_tokenizer("weightcast run")
    return _with_tokenizer("numpy", NumpySession(model), found, model.generation.stop_ids, warnings)


def _native(path: Path, given: str | None, threads: int | None) -> Runner:
    session = NativeSession(path, threads)

    @cache
    def tokenizer() -> Tokenizer | None:
        from ..app.loading import load

        return load(path, tokenizer=given).tokenizer

    needs_library = given or (session.tokenizer_caveat and _has_tokenizer_json(path))
    if needs_library and (exact := tokenizer()):
        return _with_tokenizer("native", session, exact, session.stop_ids)
    caveat = Coded(
        "longest-match",
        f"Tokenising by longest match, which costs accuracy, because {session.tokenizer_caveat}. Give --tokenizer.",
    )
    warnings = [caveat] if session.tokenizer_caveat else []
    return Runner("native", session, session.encode, session.token_bytes, session.stop_ids, tokenizer, warnings)


def _has_tokenizer_json(path: Path) -> bool:
    from ..runtime_formats.safetensors import read_safetensors
    from ..storage.resolve import locate

    return "tokenizer.json" in read_safetensors(locate(path)).tensors


def _onnx(folder: Path, given: str | None, threads: int | None) -> Runner:
    from ..engines.onnx_session import OnnxSession
    from ..readers.common.generation import read_generation
    from ..readers.tokenizers import find_tokenizer
    from ..runtime_formats.text import read_fields
    from ..storage.resolve import locate

    tokenizer = find_tokenizer(locate(given or folder))
    if tokenizer is None:
        raise InputError(f"{given or folder} holds no tokenizer. Give one with --tokenizer PATH.")
    files = [locate(folder) / name for name in ("generation_config.json", "config.json")]
    configs = [read_fields(file) for file in files if file.is_file()]
    stop_ids = read_generation(configs, None).stop_ids
    return _with_tokenizer("onnxruntime", OnnxSession(folder, threads), tokenizer, stop_ids)


def _with_tokenizer(
    engine: str, session: Session, tokenizer: Tokenizer, stop_ids: Sequence[int], warnings: Sequence[str] = ()
) -> Runner:
    def encode(text: str, plain_prompt: bool) -> list[int]:
        return tokenizer.encode(text, add_bos=plain_prompt and tokenizer.adds_bos)

    stops = [*stop_ids, *([] if tokenizer.eos_id is None else [tokenizer.eos_id])]
    return Runner(engine, session, encode, _token_bytes(tokenizer), stops, lambda: tokenizer, warnings)


def _token_bytes(tokenizer: Tokenizer) -> Callable[[int], bytes]:
    table = {id: token.data for id, token in enumerate(tokenizer.tokens()) if token and token.kind != "special"}
    return lambda id: table.get(id, b"")
