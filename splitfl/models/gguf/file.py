"""Writes the GGUF file a tensor at a time, and the Modelfile beside it."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from splitfl.core.tensors import Lazy
from splitfl.data.text import tokenizer as tokenizers
from splitfl.data.text.chat_template import ChatTemplate
from splitfl.job.schema import Config
from splitfl.models.export import Destination, narrowed, write_files
from splitfl.models.export_text import end_ids
from splitfl.models.gguf import modelfile, refusal
from splitfl.models.gguf.architectures import Model
from splitfl.models.gguf.prompts import Prompts
from splitfl.models.gguf.vocabulary import Vocabulary

log = logging.getLogger(__name__)

FILE = "model.gguf"
_TENSOR_TYPES = {
    "float32": gguf.GGMLQuantizationType.F32,
    "bfloat16": gguf.GGMLQuantizationType.BF16,
    "float16": gguf.GGMLQuantizationType.F16,
}
_FILE_TYPES = {
    "fp32": gguf.LlamaFileType.ALL_F32,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "fp16": gguf.LlamaFileType.MOSTLY_F16,
}


def write(destination: Destination, config: Config, settings: dict[str, Any], weights: Lazy) -> Path:
    """`settings` are transformers' config, with its defaults. `weights` are merged, under transformers' names."""
    model, base = Model(settings), destination.base
    tensors = model.tensors(weights)
    # llama.cpp takes norms and biases in FP32 only.
    matrices = [name for name, type_ in tensors.layout.items() if len(type_.shape) > 1]
    tensors |= narrowed(tensors.only(matrices), destination.dtype)

    if not (base / tokenizers.FILE).exists():
        raise refusal("a GGUF file needs a tokenizer, and this run was trained on ids")
    rows, keywords = tensors.layout["token_embd.weight"].shape[0], config.data.chat_template_kwargs or {}
    tokenizer = tokenizers.SubwordTokenizer(base / tokenizers.FILE, rows)
    vocabulary = Vocabulary(tokenizer, rows)
    ends = end_ids(base, config.data.eod_id, ChatTemplate(tokenizer, keywords).end_of_turn)
    prompts = Prompts(tokenizer, vocabulary, keywords, [id_ for id_ in ends if id_ < rows])

    writer = gguf.GGUFWriter(None, model.name)
    writer.add_file_type(_FILE_TYPES[destination.dtype])
    model.add_settings(writer)
    vocabulary.add_to(writer)
    prompts.add_to(writer)
    contents = {}
    if for_ollama := modelfile.text(FILE, prompts):
        contents[modelfile.FILE] = for_ollama.encode()
    else:
        log.warning(
            "The chat template has no simple form for Ollama, so there is no Modelfile. Write one with a TEMPLATE."
        )
    return write_files(destination, FILE, lambda path: _write(path, writer, tensors), contents)


def _write(path: Path, writer: gguf.GGUFWriter, tensors: Lazy) -> None:
    for name, type_ in tensors.layout.items():
        writer.add_tensor_info(name, type_.shape, np.dtype(type_.dtype), type_.size, _TENSOR_TYPES[type_.dtype])
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in tensors:
            writer.write_tensor_data(np.ascontiguousarray(tensors[name]))
