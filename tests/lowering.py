"""Sentence encoders whose do_lower_case is in sentence_bert_config.json, as in the bge models."""

import json

from tests.checkpoints import checkpoint, write_json
from tests.preprocessors import write_tokenizer

LOWERED = ("uncased", "cased by its config", "accents kept", "no class")


def write_lowering_encoder(folder, tokenizer):
    folder = checkpoint(folder, "bert-mean")
    config = (folder / "config.json").read_text()
    (write_tokenizer(folder, tokenizer) / "config.json").write_text(config)
    settings = (folder / "tokenizer_config.json").read_text()
    write_json(folder, "tokenizer_config.json", json.loads(settings) | {"pad_token": "[PAD]"})
    write_json(folder, "1_Pooling/config.json", {"word_embedding_dimension": 64, "pooling_mode": "mean"})
    modules = json.loads((folder / "modules.json").read_text())
    write_json(folder, "modules.json", [one | {"name": str(at)} for at, one in enumerate(modules)])
    write_json(folder, "sentence_bert_config.json", {"do_lower_case": True, "max_seq_length": 32})
    return folder
