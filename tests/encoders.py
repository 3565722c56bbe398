"""Small random Hugging Face encoders, saved as a user's folder would be."""

import hashlib
import tempfile
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from epsilo.models.design import seeded
from epsilo.study.encoders import fetch_encoder, import_transformers
from epsilo.study.tokenizers import fetch_tokenizer

WORDS = """[PAD] [UNK] [CLS] [SEP] left right breast lung colon prostate
kidney skin carcinoma ductal adenocarcinoma cell the of no and in tumor diagnosis , . :"""
SHAPE = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SHAPE |= {"intermediate_size": 40, "max_position_embeddings": 128, "vocab_size": 30}
SHAPE |= {"pad_token_id": 0}
EXTRAS = {
    "big_bird": {"block_size": 4, "num_random_blocks": 1},
    "longformer": {"attention_window": 8},
}


def save_encoder(folder, family="bert"):
    transformers = import_transformers()
    configuration = transformers.AutoConfig.for_model(family, **SHAPE, **EXTRAS.get(family, {}))
    with seeded(0):
        transformers.AutoModel.from_config(configuration).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS.split())}, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.Lowercase(),
        pre_tokenizers.Whitespace(),
    )
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))


@cache
def attach_encoder(family):
    with tempfile.TemporaryDirectory() as name:
        save_encoder(folder := Path(name), family)
        encoder, weights = fetch_encoder(".", folder, embeddings_only=False)
        tokenizer = fetch_tokenizer(".", folder)
    sha256 = hashlib.sha256(weights).hexdigest()
    return {
        "tokenizer": tokenizer,
        "encoder": encoder,
        "weights": weights,
        "weights_sha256": sha256,
    }
