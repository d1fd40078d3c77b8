"""Calibration of a model that is known by name only: transformers runs it, and a hook sees each product with a matrix.

transformers renames, fuses and stacks tensors as it loads them, so a matrix is recognised by its first row.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from ..canonical.model import ByNameModel
from ..common.coded import Coded
from ..common.errors import UnsupportedError, import_extra, listing
from ..engines.transformers_classes import class_of, silenced
from ..engines.user_text import SEQUENCE_TOKENS, UserText
from ..quantization.statistics import Measurements
from ..tensors.dtypes import BF16, F32
from ..tensors.tensor import Tensor
from .recorder import Findings, Recorder
from .sample import Sample, sample_of

_WITHOUT_DATA = "Leave --calibrate out, with a --quant that needs no data, such as fp8 or int4-group."
_EXPERT_NUMBER = re.compile(r"(?<=experts)\.\d+")
_Signature = tuple[int, bytes]
_SIGNATURE_LENGTH = 64


class CalibrationByName:
    """Its `measurements` can be planned with at once, and read after `run`. They have no Hessians."""

    def __init__(self, model: ByNameModel, matrices: Mapping[str, Tensor]) -> None:
        """`matrices` are those to measure, as [out, in]. It refuses at once what transformers has no class for."""
        self._torch, self._transformers = import_extra("torch", "torch"), import_extra("transformers", "torch")
        self._model, self._matrices = model, matrices
        self._dtype = BF16 if model.dtype == BF16 else F32
        self._findings = Findings({}, {})
        self.measurements = Measurements(
            lambda: self._findings.ranges, lambda name: self._findings.importance.get(name)
        )
        stated = model.checkpoint.config
        if stated.get("quantization_config"):
            raise self._refusal("it is quantised. Export it with --quant none first, and calibrate that folder.")
        if model.family not in self._transformers.CONFIG_MAPPING:
            raise self._refusal(f"transformers has no class for it, and its own code is never run. {_WITHOUT_DATA}")
        self._config = self._in_transformers(
            lambda: self._transformers.CONFIG_MAPPING[model.family].from_dict(dict(stated))
        )

    def sample(self, text: UserText, most_tokens: int) -> Sample:
        config = self._config.get_text_config()
        context = getattr(config, "max_position_embeddings", None) or SEQUENCE_TOKENS
        vocab_size = self._in_transformers(lambda: config.vocab_size)
        return sample_of(text, self._model.require_tokenizer(text.flag), context, vocab_size, most_tokens)

    @property
    def least_memory(self) -> int:
        """The whole model is loaded, and its experts are held twice while they are stacked."""
        return 2 * self._model.parameters * self._dtype.itemsize

    def run(self, sample: Sample) -> list[str]:
        """Measure, and return a warning if the hook did not see every matrix."""
        module, recorder = self._load(), Recorder()
        with self._torch.no_grad(), self._hook(recorder):
            for ids in sample.sequences:
                self._in_transformers(module, input_ids=self._torch.tensor([ids]), use_cache=False)
        found = recorder.findings(())
        if not found.ranges:
            raise self._refusal(f"no hook saw the input of any of its matrices. {_WITHOUT_DATA}")
        unseen = [name for name in self._matrices if name not in found.ranges]
        self._findings = Findings(_widest_ranges(unseen, found.ranges) | found.ranges, found.importance)
        if not unseen:
            return []
        message = (
            f"In calibration, no hook saw the input of {len(unseen)} matrices: {listing(unseen, len(unseen))}. They "
            "are rounded without data, for the widest range of inputs that others had. "
            "--quant-exclude keeps them in floats."
        )
        return [Coded("matrices-not-calibrated", message)]

    def _load(self) -> Any:
        """From the model's own tensors, so that adapters and --set count."""
        torch, dtype = self._torch, getattr(self._torch, self._dtype.name)
        state = {
            name: torch.from_numpy(tensor.numpy(F32).copy()).to(dtype if tensor.dtype == self._dtype else torch.float32)
            for name, tensor in self._model.tensors.items()
        }
        # transformers 5 would multiply by all experts in one call, in which they cannot be told apart.
        one_by_one = {"experts_implementation": "eager"} if hasattr(self._config, "_experts_implementation") else {}

        def loaded() -> Any:
            kind = class_of(self._transformers, self._model.checkpoint.config)
            if kind is self._transformers.AutoModelForCausalLM:
                kind = self._transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self._config)]
            return kind.from_pretrained(
                None, config=self._config, state_dict=state, dtype=dtype, output_loading_info=True, **one_by_one
            )

        module, report = self._in_transformers(loaded)
        if missing := sorted(report["missing_keys"]):
            raise self._refusal(f"transformers' class for it finds no {listing(missing, 3)}. {_WITHOUT_DATA}")
        return module.eval()

    def _hook(self, recorder: Recorder) -> Any:
        """A context in which `recorder` gets the input of each linear layer, and of each expert in a stack."""
        torch = self._torch
        by_signature: dict[_Signature, list[str]] = defaultdict(list)
        for name, matrix in self._matrices.items():
            by_signature[self._signatures(torch.tensor(matrix[:1].numpy(F32)))[0]].append(name)
        by_place: dict[tuple[Any, ...], list[str]] = {}

        def record(x: Any, weight: Any) -> None:
            place = (weight.data_ptr(), weight.shape, *self._signatures(weight[:1]))
            if place not in by_place:
                by_place[place] = [
                    name for each in set(self._signatures(weight)) for name in by_signature.get(each, ())
                ]
            values = x.reshape(-1, x.shape[-1]).float().numpy()
            for name in by_place[place] if len(values) else ():
                recorder.on_input(name, values)

        class Hook(torch.overrides.TorchFunctionMode):  # type: ignore[misc, name-defined]
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                if function is torch.nn.functional.linear and len(args) > 1 and args[1].ndim == 2:
                    record(*args[:2])
                return function(*args, **(kwargs or {}))

        return Hook()

    def _signatures(self, matrix: Any) -> list[_Signature]:
        """For each row, its length and its first values. They are in bf16, so that no cast changes them."""
        starts = matrix.detach()[:, :_SIGNATURE_LENGTH].bfloat16().float().numpy()
        return [(matrix.shape[1], row.tobytes()) for row in starts]

    def _in_transformers(self, work: Callable[..., Any], **keywords: Any) -> Any:
        with silenced(self._transformers):
            try:
                return work(**keywords)
            except Exception as error:  # transformers raises every kind
                said = " ".join(str(error).split())
                raise self._refusal(f"transformers cannot load or run it: {said:.300}. {_WITHOUT_DATA}") from error

    def _refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._model.checkpoint.where} is known by name only, and cannot be calibrated: {reason}"
        )


def _widest_ranges(unseen: list[str], ranges: Mapping[str, float]) -> dict[str, float]:
    """For an expert, that of its layer's others. For any other matrix, that of the whole model."""
    widest: dict[str, float] = defaultdict(float)
    for name, peak in ranges.items():
        kind = _EXPERT_NUMBER.sub("", name)
        widest[kind] = max(widest[kind], peak)
    overall = max(ranges.values())
    return {name: widest.get(_EXPERT_NUMBER.sub("", name), overall) for name in unseen}
