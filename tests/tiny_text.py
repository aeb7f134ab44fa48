"""Tiny random language models, saved in the layouts of the real ones. Nothing is downloaded."""

import json
import string
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers


def write_tiny_text_encoder(directory, seed=0, pooling=None, normalise=True) -> Path:
    """Save a BERT sentence encoder with width 32, a character vocabulary and a limit of 128 tokens."""
    directory = Path(directory)
    letters = string.ascii_lowercase + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ",", *letters, *(f"##{letter}" for letter in letters)]
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=160,
        initializer_range=0.2,
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        transformers.BertModel(config).save_pretrained(directory)
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(directory)
    modules = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if normalise else {})
    module_list = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in modules.items()]
    (directory / "modules.json").write_text(json.dumps(module_list))
    (directory / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 128}))
    (directory / "1_Pooling").mkdir(exist_ok=True)
    (directory / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": 32} | (pooling or {"pooling_mode_mean_tokens": True}))
    )
    return directory


def write_tiny_clip(directory, seed=0, quick_gelu=True, custom_text=False, **text_settings) -> Path:
    """Save an open_clip model with 24-dimensional embeddings."""
    import open_clip

    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    config = {
        "embed_dim": 24,
        "quick_gelu": quick_gelu,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 3} | text_settings,
    }
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = (open_clip.CustomTextCLIP if custom_text else open_clip.CLIP)(**config)
        weights = {name: value + 0.05 * torch.randn_like(value) for name, value in model.state_dict().items()}
    save_file(weights, directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config | {"custom_text": custom_text}}))
    return directory


_WORDS = """a the The A This In is this image shows foreground room kitchen street road car table chair bed wall window
door tree sky lamp sofa sink with and near beside small large dark bright wooden long USER ASSISTANT , . : ?"""
_TEMPLATE = (
    "{% for message in messages %}{{ message.role | upper }}: {% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def build_word_tokenizer():
    words = ["<unk>", "<s>", "</s>", "<pad>", "<image>", *_WORDS.split()]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens={"image_token": "<image>"},
    )


def write_tiny_captioner(directory, seed=0, decoder="llama") -> Path:
    """Save a LLaVA-1.6 with a small word vocabulary. Its captions depend on the image."""
    tokenizer = build_word_tokenizer()
    size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    grids = [[32, 64], [64, 32], [64, 64]]
    text = {"model_type": decoder, "vocab_size": len(tokenizer), "num_key_value_heads": 2, "initializer_range": 0.3}
    config = transformers.LlavaNextConfig(
        vision_config=size | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 16},
        text_config=size | text | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 3},
        image_token_index=tokenizer.image_token_id,
        image_grid_pinpoints=grids,
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        transformers.LlavaNextForConditionalGeneration(config).save_pretrained(directory)
    images = transformers.LlavaNextImageProcessor(size={"shortest_edge": 32}, crop_size=32, image_grid_pinpoints=grids)
    transformers.LlavaNextProcessor(
        images,
        tokenizer,
        patch_size=16,
        vision_feature_select_strategy="default",
        chat_template=_TEMPLATE,
        num_additional_image_tokens=1,
    ).save_pretrained(directory)
    return Path(directory)
