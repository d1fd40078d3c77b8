"""One rank's file copied over another's. The trainers' forms of this are tested with each trainer."""

import shutil

import pytest

import weightcast
from support.layouts import write_meta
from support.models import tiny


def test_metas_part_that_is_there_twice_is_refused(tmp_path):
    source = write_meta(tiny("llama", vocab_size=336).module, tmp_path / "source", 2)
    weightcast.load(source)
    shutil.copy(source / "consolidated.01.pth", source / "consolidated.00.pth")
    with pytest.raises(weightcast.InputError, match="there twice"):
        weightcast.load(source)
