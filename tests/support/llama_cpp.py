"""Small tokenizers with the rules of well-known ones, and llama.cpp's server on a GGUF file."""

import json
import subprocess
import urllib.request
from contextlib import contextmanager

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from tests.support.text import FIELD_INPUTS, SPECIALS

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|NUMBERS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEXTS = [path.read_text() for path in sorted(FIELD_INPUTS.glob("*.jsonl"))] + ["12 2024 1234    it's\n\n"] * 9


def _words(numbers):
    split = pre_tokenizers.Split(Regex(_WORDS.replace("NUMBERS", numbers)), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _byte_level(pre_tokenizer, normalizer=None, ignore_merges=False):
    tokenizer = tokenizers.Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoders.ByteLevel()
    tokenizer.normalizer = normalizer
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": SPECIALS}
    tokenizer.train_from_iterator(
        _TEXTS, tokenizers.trainers.BpeTrainer(vocab_size=400, show_progress=False, **options)
    )
    return tokenizer


def _sentencepiece(normalizer=None, pre_tokenizer=None):
    """As transformers converts one: any two pieces that make a third are merged, in the order of the third."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(_TEXTS, tokenizers.trainers.BpeTrainer(vocab_size=160, show_progress=False))
    pieces = [*sorted(learner.get_vocab(), key=learner.token_to_id), "▁▁", "▁▁▁▁"]
    cuts = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    merges = [(left, right) for left, right in cuts if left in pieces and right in pieces]
    tokens = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    model = models.BPE({token: id_ for id_, token in enumerate(tokens)}, merges, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


def _gemma():
    tokenizer = _sentencepiece(normalizers.Replace(" ", "▁"), pre_tokenizers.Split(" ", "merged_with_previous"))
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("▁▁", "▁▁▁▁", "\n\n")])
    return tokenizer


_GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
TOKENIZERS = {
    "gpt2": lambda: _byte_level(_GPT2),
    "smollm": lambda: _byte_level(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), _GPT2])),
    "llama3": lambda: _byte_level(_words(r"\p{N}{1,3}"), ignore_merges=True),
    "dbrx": lambda: _byte_level(_words(r"\p{N}{1,3}")),
    "qwen": lambda: _byte_level(_words(r"\p{N}"), normalizers.NFC()),
    "llama2": lambda: _sentencepiece(normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])),
    "mistral": lambda: _sentencepiece(None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "gemma": _gemma,
}


@contextmanager
def serving(path, address):
    """Yields a function that posts to the server. It computes in FP32 throughout."""

    def post(route, **body):
        request = urllib.request.Request(f"http://{address}{route}", json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)

    host, port = address.split(":")
    command = ["llama-server", "-m", path, "--host", host, "--port", port, "--offline", "--no-warmup", "--jinja"]
    command += ["--threads", "1", "--parallel", "1", "--flash-attn", "off", "-ctk", "f32", "-ctv", "f32"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as server:
        try:
            said = []
            for line in server.stdout:
                said.append(line)
                if "server is listening" in line:
                    break
            else:
                raise AssertionError("".join(said))
            yield post
        finally:
            server.kill()
