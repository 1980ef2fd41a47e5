"""transformers and peft."""

from functools import partial

import peft
import torch
import transformers
from composer.models import HuggingFaceModel
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.utils.data import DataLoader
from transformers.optimization import AdafactorSchedule
from transformers.trainer_pt_utils import LengthGroupedSampler

from tests import parts
from tests.gallery.bench import BATCH, SAMPLES, STEPS, bfloat16_model, case, optimizer_case, scheduler_case, step_of
from tests.objects.scenarios import at_batch, on

WORDS = ["[PAD]", "[MASK]", "[UNK]", *"abcdefghijklm"]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}


def tokenizer():
    words = Tokenizer(WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", mask_token="[MASK]")


def texts():
    """They have 5 to 28 tokens."""
    return [{"input_ids": [3 + (row + place**2) % 13 for place in range(5 + row)]} for row in range(SAMPLES)]


def text_loader(collator=None, **options):
    collator = collator or transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    return DataLoader(texts(), BATCH, shuffle="sampler" not in options, collate_fn=collator, **options)


def llama(**options):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **SIZES, **options))


def lora(**options):
    return peft.LoraConfig(r=2, lora_dropout=0.2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **options)


optimizer_case(
    "transformers",
    "Adafactor",
    partial(parts.adafactor, relative_step=False, scale_parameter=False, beta1=0.9),
    bfloat16_model,
)
scheduler_case(
    "transformers",
    "get_cosine_with_hard_restarts_schedule_with_warmup",
    lambda optimizer: transformers.get_cosine_with_hard_restarts_schedule_with_warmup(optimizer, 3, STEPS, 2),
)


@case("transformers", "AdafactorSchedule")
def adafactor_with_its_own_rate(fit, is_used):
    net = parts.model()
    optimizer = parts.adafactor(net.parameters()) if is_used else torch.optim.SGD(net.parameters(), 0)
    schedule = AdafactorSchedule(optimizer) if is_used else None
    fit(net=net, optimizer=lambda *_, lr: optimizer, schedulers=schedule)


@case("transformers", "LengthGroupedSampler")
def length_grouped(fit, is_used):
    sampler = LengthGroupedSampler(BATCH, texts(), generator=torch.Generator().manual_seed(1))
    fit(net=HuggingFaceModel(llama()), data=text_loader(sampler=sampler if is_used else None))


@case("transformers", "DataCollatorForLanguageModeling")
def masking_with_a_seed(fit, is_used):
    collator = transformers.DataCollatorForLanguageModeling(
        tokenizer(), mlm_probability=0.4, seed=5 if is_used else None
    )
    bert = transformers.BertForMaskedLM(transformers.BertConfig(num_attention_heads=2, **SIZES))
    fit(net=HuggingFaceModel(bert), data=text_loader(collator))


@case("transformers", "LlamaForCausalLM")
def dynamic_rope(fit, is_used):
    # Its frequencies follow the longest batch so far, in a buffer that is not persistent.
    scaling = {"rope_type": "dynamic", "factor": 4.0} if is_used else None
    fit(net=HuggingFaceModel(llama(max_position_embeddings=8, rope_scaling=scaling)), data=text_loader())


@case("peft", "LoraConfig")
def lora_with_dora(fit, is_used):
    net = HuggingFaceModel(llama(), peft_config=lora(use_dora=True), should_save_peft_only=True)
    fit(net=net, data=text_loader(), lr=0.02 * is_used)


@case("peft", "AdaLoraConfig")
def adalora(fit, is_used):
    budget = {"init_r": 4, "target_r": 1, "tinit": 2, "tfinal": 5, "deltaT": 2, "total_step": STEPS}
    config = peft.AdaLoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **budget)
    model = peft.get_peft_model(llama(), config)
    allocates = on("batch_end", lambda state: model.base_model.update_and_allocate(step_of(state)))
    fit(is_used and allocates, net=HuggingFaceModel(model, should_save_peft_only=False), data=text_loader())
    return config.rank_pattern


@case("peft", "inject_adapter_in_model")
def adapter_in_mid_fit(fit, is_used):
    def inject(state):
        peft.inject_adapter_in_model(lora(), model)
        state.optimizers[0].add_param_group({"params": [one for one in model.parameters() if one.requires_grad]})

    model = llama()
    fit(is_used and at_batch(3, inject), net=HuggingFaceModel(model), data=text_loader())


@case("peft", "merge_adapter")
def merged_for_an_epoch(fit, is_used):
    model = peft.get_peft_model(llama(), lora())
    model.get_output_embeddings().requires_grad_()
    merges = [at_batch(5, lambda state: model.merge_adapter()), at_batch(11, lambda state: model.unmerge_adapter())]
    fit(*merges if is_used else (), net=HuggingFaceModel(model, should_save_peft_only=False), data=text_loader())
