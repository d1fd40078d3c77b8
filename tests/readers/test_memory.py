import copy

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer

import weightcast
from support.adapters import ADAPTERS, adapted, prompt_for, randomized
from support.folders import assert_computes
from support.models import CHAT_TEMPLATE, FAMILIES, IDS, reference_logits, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def module_copy():
    return copy.deepcopy(tiny().module)


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("case", FAMILIES)
def test_a_module_of_each_family(case):
    model = assert_computes(tiny(case).module, tiny(case).logits())
    assert model.config == weightcast.load(tiny(case).path).config


@pytest.mark.parametrize("name", [name for name in ADAPTERS if name != "lora-bias-first"])
def test_a_peft_model_is_merged_on_the_way(name):
    case, settings = ADAPTERS[name]
    module = adapted(case, **settings)
    assert_computes(module, reference_logits(module, prompt_for(module)), prompt_for(module))


def test_adapters_count_as_they_do_in_the_forward_pass():
    module = adapted("llama", modules_to_save=["norm"])
    with module.disable_adapter():
        assert_computes(module, tiny().logits())
    module = adapted("llama")
    module.add_adapter("second", LoraConfig(r=3, target_modules=["q_proj", "lm_head"]))
    for active in (["second"], ["default", "second"]):
        module.base_model.set_adapter(active)
        assert_computes(randomized(module), reference_logits(module, IDS))
    module.merge_adapter()
    assert_computes(module, reference_logits(module, IDS))


def test_wrappers_are_seen_through(process_group):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    module = adapted("llama")
    expected, layers = reference_logits(module, IDS), module.get_base_model().model.layers
    layers[1] = checkpoint_wrapper(layers[1])
    assert_computes(torch.nn.parallel.DistributedDataParallel(torch.compile(module, backend="eager")), expected)


def test_an_export_changes_nothing_and_keeps_dtype_tokenizer_and_stop_ids(tmp_path):
    module = adapted("llama").train()
    for name, parameter in module.named_parameters():
        parameter.data = parameter.data if "lora_" in name else parameter.data.bfloat16()
    module.get_base_model().generation_config.eos_token_id = [2, 6]
    before = copy.deepcopy(module.state_dict())
    tokenizer = AutoTokenizer.from_pretrained(tiny().path)
    weightcast.export(module, tmp_path / "out", "hf", tokenizer=tokenizer, verify=True)
    assert module.training
    assert before.keys() == module.state_dict().keys()
    assert all(torch.equal(before[name], tensor) for name, tensor in module.state_dict().items())
    assert {tensor.dtype for tensor in load_file(tmp_path / "out" / "model.safetensors").values()} == {torch.bfloat16}
    written = weightcast.load(tmp_path / "out")
    assert (written.generation.stop_ids, written.tokenizer.chat_template) == ((2, 6), CHAT_TEMPLATE)


def test_a_state_dict_with_its_config_in_any_form():
    source = tiny("gpt2")
    state = {f"module._orig_mod.{name}": tensor for name, tensor in source.module.state_dict().items()}
    for config in (source.module.config, source.module.config.to_dict(), source.path, source.path / "config.json"):
        assert assert_computes(state, source.logits(), config=config).config.head.tied
    strided = {name: t.T.contiguous().T if t.ndim == 2 else t for name, t in state.items()}
    assert_computes(strided, source.logits(), config=source.path)
    assert_computes({name: tensor.numpy() for name, tensor in state.items()}, source.logits(), config=source.path)


def test_what_is_no_whole_model_is_refused_with_the_way_out():
    class Params4bit(torch.nn.Parameter):
        """Known by its name, as bitsandbytes need not be installed."""

    packed, zero3 = module_copy(), module_copy()
    packed.lm_head.weight = Params4bit(torch.zeros(8, 1, dtype=torch.uint8), requires_grad=False)
    zero3.lm_head.weight.ds_id = 0
    prompted = get_peft_model(module_copy(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for source, message in (
        (module_copy().to("meta"), "meta device.*export its checkpoint folder"),
        (packed, "lm_head.weight is quantised.*lora=ADAPTER"),
        (zero3, "sharded.*Gather it first"),
        (prompted, "learned prompt"),
        (adapted("llama", lora_bias=True), "export the base with lora=ADAPTER"),
        (get_peft_model(module_copy(), IA3Config()), "merge_and_unload"),
        (tiny().module.state_dict(), "Add config="),
        (adapted("llama").state_dict(), "Pass the PEFT model itself"),
        ({"step": 3}, "not a tensor"),
        (42, "is not a source"),
    ):
        with pytest.raises(weightcast.InputError, match=message):
            weightcast.load(source)


def test_a_model_sharded_by_fsdp_is_refused(process_group):
    from torch.distributed.fsdp import fully_shard

    module = fully_shard(module_copy(), mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    with pytest.raises(weightcast.UnsupportedError, match=r"sharded.*full_state_dict=True"):
        weightcast.load(module)
