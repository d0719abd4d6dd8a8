"""Model families of transformers, built from tiny configs."""

import numpy
import pytest
import torch
import transformers

from clients.steps import assert_trains_as_eager
from models import randn

pytestmark = pytest.mark.filterwarnings("ignore::torch_xla.PerformanceWarning")

# A config takes those that it has.
TINY = {
    **dict.fromkeys(
        ("hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"), 32
    ),
    **dict.fromkeys(
        """intermediate_size moe_intermediate_size shared_expert_intermediate_size d_ff ffn_dim
        hidden_dim encoder_ffn_dim decoder_ffn_dim""".split(),  # noqa: SIM905
        64,
    ),
    **dict.fromkeys(
        """num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers
        num_attention_heads num_key_value_heads encoder_attention_heads decoder_attention_heads
        num_experts_per_tok""".split(),  # noqa: SIM905
        2,
    ),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "d_kv"), 16),
    "vocab_size": 64,
    "image_size": 96,
    "patch_size": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
IDS = torch.randint(3, 64, (2, 12), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(12) < torch.tensor([[12], [9]])).long()
TEXT = {"input_ids": IDS, "attention_mask": MASK, "labels": IDS.masked_fill(MASK == 0, -100)}
IMAGES = {"pixel_values": randn(4, 3, 96, 96), "labels": torch.tensor([0, 1, 1, 0])}
SOUND = {"input_values": randn(2, 800), "labels": IDS[:, :4]}
FILTERS = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2), "mask_time_prob": 0.0}
STAGES = {"hidden_sizes": [8, 16, 16, 16], "depths": [1, 1, 1, 1]}

KINDS = [
    (
        "CausalLM",
        TEXT,
        """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox opt bloom
        falcon olmo2 stablelm mixtral qwen2_moe qwen3_moe olmoe granitemoe gpt_oss deepseek_v3 mamba
        mamba2 falcon_mamba jamba rwkv""",
    ),
    ("MaskedLM", TEXT, "bert roberta distilbert albert electra deberta-v2 modernbert"),
    ("Seq2SeqLM", TEXT, "t5 bart"),
    ("ImageClassification", IMAGES, "vit dinov2 beit swin convnext resnet mobilenet_v2"),
    ("CTC", SOUND, "wav2vec2 hubert"),
    ("SpeechSeq2Seq", {"input_features": randn(2, 80, 20), "labels": IDS}, "whisper"),
]
OWN = {
    "falcon": {"head_dim": None},
    "deepseek_v3": {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "head_dim": None}
    | {"kv_lora_rank": 8, "q_lora_rank": 8},
    "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "swin": {
        "num_attention_heads": None,
        "num_hidden_layers": None,
        "num_layers": None,
        "hidden_size": None,
        "embed_dim": 8,
        "depths": [2, 1],
        "num_heads": [2, 2],
        "window_size": 4,
        "patch_size": 4,
    },
    "convnext": STAGES | {"patch_size": 4},
    "resnet": STAGES | {"embedding_size": 8},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "t5": {"decoder_start_token_id": 1},
    "wav2vec2": FILTERS,
    "hubert": FILTERS,
    "whisper": {"max_source_positions": 10},
}


def config_of(family):
    usual = transformers.AutoConfig.for_model(family)
    options = {name: value for name, value in TINY.items() if hasattr(usual, name)}
    # The device draws other numbers than the CPU.
    options |= {
        name: 0.0
        for name, value in usual.to_dict().items()
        if ("drop" in name or "jitter" in name) and isinstance(value, float)
    }
    options |= OWN.get(family, {})
    return transformers.AutoConfig.for_model(
        family, **{name: value for name, value in options.items() if value is not None}
    )


@pytest.mark.parametrize(
    ("task", "batch", "family"),
    [
        pytest.param(task, batch, each, id=each)
        for task, batch, all in KINDS
        for each in all.split()
    ],
)
def test_family(task, batch, family):
    torch.manual_seed(0)
    numpy.random.seed(0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config_of(family))
    assert_trains_as_eager(model, batch, lambda own, given: own(**given).loss)
