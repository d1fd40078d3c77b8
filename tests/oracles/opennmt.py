"""The real OpenNMT-py, run in this process. Nothing here imports weightcast."""

import os
from argparse import Namespace
from pathlib import Path

import torch
from onmt.bin.translate import _get_parser, translate
from onmt.inputters.text_utils import numericalize
from onmt.model_builder import load_test_model
from onmt.transforms import TransformPipe, get_transforms_cls, make_transforms
from onmt.utils.parse import ArgumentParser


def load(checkpoint):
    """The vocabularies and the model. torch's safe loader must accept the file once it is allowed `Namespace`."""
    opt = _get_parser().parse_args(["-model", str(checkpoint), "-src", os.devnull, "-self_attn_type", "scaled-dot"])
    with torch.serialization.safe_globals([Namespace]):
        return load_test_model(opt)[:2]


def logits(checkpoint, ids):
    _, model = load(checkpoint)
    with torch.no_grad():
        hidden, _ = model(torch.tensor(ids).view(1, -1, 1), None, torch.tensor([len(ids)]))
        return model.generator(hidden)[0].numpy()


def complete(prompts, *flags):
    """What onmt_translate writes. Its files go to the working directory."""
    Path("prompts.txt").write_text("".join(f"{prompt}\n" for prompt in prompts), encoding="utf-8")
    with torch.serialization.safe_globals([Namespace]):
        translate(_options(*flags))
    return Path("completions.txt").read_bytes().decode().split("\n")[:-1]


class Text:
    """How onmt_translate turns a prompt into ids, and ids into text."""

    def __init__(self, config):
        opt = _options("-config", config)
        ArgumentParser._get_all_transform_translate(opt)
        ArgumentParser._validate_transforms_opts(opt)
        ArgumentParser.validate_translate_opts_dynamic(opt)
        self.vocabs, _ = load(opt.models[0])
        transforms = make_transforms(opt, get_transforms_cls(opt._all_transform), self.vocabs)
        self.pipe = TransformPipe.build_from(list(transforms.values()))

    def encode(self, text):
        words = text.replace("\n", "｟newline｠").split(" ")
        tokens = self.pipe.apply({"src": words, "tgt": None})["src"]
        return numericalize(self.vocabs, {"src": {"src": " ".join(tokens)}, "tgt": None})["src"]["src_ids"]

    def decode(self, ids):
        tokens = [self.vocabs["tgt"].lookup_index(id) for id in ids]
        return self.pipe.apply_reverse(tokens).replace("｟newline｠", "\n")


def _options(*flags):
    return _get_parser().parse_args(["-src", "prompts.txt", "-output", "completions.txt", *flags])
