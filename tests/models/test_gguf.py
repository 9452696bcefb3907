"""llama.cpp computes with a GGUF export what the run does, and an export that it would not is refused."""

import json
import shutil

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from transformers import AutoConfig, AutoTokenizer

import splitfl
from splitfl.core.errors import InputError
from splitfl.core.tensors import BFLOAT16, Lazy
from splitfl.data.text.tokenizer import SubwordTokenizer
from splitfl.models.gguf import modelfile
from splitfl.models.gguf.architectures import Model
from splitfl.models.gguf.prompts import Prompts
from splitfl.models.gguf.vocabulary import Vocabulary
from splitfl.runs.stored import StoredRun
from tests.support.chats import CHAT, JOB
from tests.support.hub import LLAMA3, load_model, make_model, on
from tests.support.jobs import snapshot, train
from tests.support.llama_cpp import TOKENIZERS, serving
from tests.support.text import TEMPLATES, save_tokenizer

QUESTION = [{"role": "user", "content": "Where is my parcel?"}]
ODD_TEXT = "It's 20241234,   né\tà 東京 🚚\n\n  <|im_end|>the van</s> left parcel?  "
ROWS = 448
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "rope_theta": 50.0, "factor": 4.0}
GEMMA3_ROPE = {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 20.0}}
NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}


def case(family, tokenizer, template, mark, opens=True, **settings):
    return pytest.param(family, tokenizer, template, opens, settings, marks=mark, id=f"{family}-{tokenizer}")


slow, extended = pytest.mark.slow, pytest.mark.extended
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
CASES = [
    case("llama", "llama3", "llama3", slow),
    case("qwen2", "qwen", "chatml", slow, opens=False, **NO_WINDOW),
    case("gemma3_text", "gemma", "gemma", slow, rope_parameters=GEMMA3_ROPE),
    case("llama", "smollm", "chatml", extended, opens=False, attention_bias=True, mlp_bias=True),
    case("llama", "llama2", "mistral", extended, tie_word_embeddings=False, rope_parameters=LINEAR),
    case("llama", "dbrx", None, extended, rope_parameters=YARN),
    case("mistral", "mistral", "mistral", extended, sliding_window=None),
    case("qwen2", "gpt2", "chatml", extended, rope_parameters=YARN, **NO_WINDOW),
    case("qwen3", "qwen", "chatml", extended, opens=False),
    case("gemma", "gemma", "gemma", extended),
    case("gemma2", "gemma", "gemma", extended, query_pre_attn_scalar=8, attn_logit_softcapping=1.0),
]


def base_model(folder, family, tokenizer, template, opens=True, **settings):
    ends = {"eos_token_id": 1, "pad_token_id": None}
    make_model(folder, family, vocab_size=ROWS, max_position_embeddings=128, **ends | settings)
    save_tokenizer(TOKENIZERS[tokenizer](), folder, TEMPLATES.get(template), opens)
    return JOB | {"model.pretrained": str(folder), "data.train": str(CHAT), "data.seq_length": 96, "lora.rank": 8}


@needs_llama_cpp
@pytest.mark.parametrize(("family", "tokenizer", "template", "opens", "settings"), CASES)
def test_llama_cpp_gives_the_runs_greedy_text(tmp_path, ports, caplog, family, tokenizer, template, opens, settings):
    job = base_model(tmp_path / "base", family, tokenizer, template, opens, **settings)
    own = tokenizers.Tokenizer.from_file(str(tmp_path / "base" / "tokenizer.json"))
    own.add_tokens([f"<new{n}>" for n in range(ROWS - own.get_vocab_size()) if tokenizer != "llama2"])
    own.add_tokens([tokenizers.AddedToken("parcel?", normalized=False)])
    job["data.tokenizer"] = str(save_tokenizer(own, tmp_path / "tokenizer", TEMPLATES.get(template), opens))
    run = splitfl.train(job | {"train.steps": 30, "optimizer.lr": 2e-2}, out=tmp_path / "run")
    stored = StoredRun(run.path)
    stored.export(tmp_path / "export")
    path = stored.export(tmp_path / "export", format="gguf")
    # The export names what llama.cpp does not put before a plain prompt.
    opening = {"mistral": " ", "gpt2": "<s>"}.get(tokenizer, "")
    assert (f"start a plain prompt with {opening!r}" in caplog.text) == bool(opening)

    with serving(path, ports.take()) as post:
        greedy = {"temperature": 0, "max_tokens": 30}
        answer = post("/v1/chat/completions", messages=QUESTION, **greedy)
        ids = post("/tokenize", content=opening + ODD_TEXT, add_special=True)["tokens"]
        (after,) = post("/completion", prompt=ids, n_predict=1, n_probs=ROWS + 1, logit_bias=[[" the", 100]])[
            "completion_probabilities"
        ]
    (choice,) = answer["choices"]
    assert choice["message"]["content"].strip() == run.generate(QUESTION[0]["content"], chat=True).strip()
    assert (choice["message"]["content"].strip(), choice["finish_reason"]) == (
        "It left the depot this morning.",
        "stop",
    )
    assert ids == own.encode(ODD_TEXT).ids
    if template:
        chat = AutoTokenizer.from_pretrained(tmp_path / "export").apply_chat_template(
            QUESTION, add_generation_prompt=True
        )
        assert answer["usage"]["prompt_tokens"] == len(chat["input_ids"])
    with torch.no_grad():
        expected = load_model(tmp_path / "export")(torch.tensor([ids])).logits[0, -1].log_softmax(0)
    found = {one["id"]: one["logprob"] for one in after["top_logprobs"]}
    assert [found[id_] for id_ in range(len(expected))] == pytest.approx(expected.tolist(), abs=5e-3)


@extended
@needs_llama_cpp
def test_llama_cpp_renders_a_chat_with_the_runs_keywords(tmp_path, ports):
    template = "{{ greeting }}{{ ' Think.' if enable_thinking is not false }}" + TEMPLATES["chatml"]
    (tmp_path / "mine.jinja").write_text(template)
    job = base_model(tmp_path / "base", "qwen3", "qwen", None, opens=False)
    job["data.chat_template"] = str(tmp_path / "mine.jinja")
    job["data.chat_template_kwargs"] = {"greeting": "It's\nme.", "enable_thinking": False}
    path = StoredRun(train(job, tmp_path / "run").path).export(tmp_path / "export", format="gguf")
    with serving(path, ports.take()) as post:
        assert post("/apply-template", messages=QUESTION)["prompt"].startswith("It's\nme.<|im_start|>system")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    return StoredRun(train(base_model(folder / "base", "llama", "llama3", "llama3"), folder / "run").path)


def test_the_file_states_its_ends_and_its_chat_template(stored, tmp_path):
    fields = gguf.GGUFReader(stored.export(tmp_path, format="gguf")).fields
    tokens = fields["tokenizer.ggml.tokens"].contents()
    named = [tokens[fields[f"tokenizer.ggml.{name}_token_id"].contents()] for name in ("bos", "eos", "eot")]
    assert named == ["<s>", "</s>", "<|eot_id|>"] and len(tokens) == ROWS
    assert fields["tokenizer.chat_template"].contents() == TEMPLATES["llama3"]
    assert (tmp_path / "Modelfile").read_text().startswith("FROM ./model.gguf\n")


def test_in_bf16_the_matrices_are_rounded_and_the_norms_are_not(stored, tmp_path):
    wide, narrow = (
        gguf.GGUFReader(stored.export(tmp_path / dtype, format="gguf", dtype=dtype)).tensors
        for dtype in ("fp32", "bf16")
    )
    for exact, rounded in zip(wide, narrow, strict=True):
        expected = exact.data.astype(BFLOAT16) if exact.data.ndim == 2 else exact.data
        assert np.array_equal(gguf.dequantize(rounded.data, rounded.tensor_type), expected.astype(np.float32))


def test_an_export_replaces_its_own_file_and_no_other(stored, tmp_path):
    (tmp_path / "model.gguf").write_text("another model")
    stored.export(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="already holds another model"):
        stored.export(tmp_path, format="gguf")
    assert snapshot(tmp_path) == before
    (tmp_path / "model.gguf").unlink()
    sizes = [stored.export(tmp_path, format="gguf", dtype=dtype).stat().st_size for dtype in ("fp32", "fp16")]
    assert sizes[1] < 0.6 * sizes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "gguf", "adapter": True}, "holds the merged model"),
        ({"format": "onnx"}, "choose one of safetensors, gguf"),
        ({"dtype": "int8"}, "choose one of fp32, bf16, fp16"),
    ],
)
def test_options_that_cannot_be_met_are_refused(stored, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        stored.export(tmp_path / "export", **options)
    assert not (tmp_path / "export").exists()


@extended
@pytest.mark.parametrize(("family", "message"), [("gpt2", "this model is a gpt2"), ("qwen3", "trained on ids")])
def test_a_run_of_another_family_or_without_a_tokenizer_is_refused(pretrained, tmp_path, family, message):
    run = train(pretrained(family) | on("torch") | {"train.steps": 0}, tmp_path / "run")
    with pytest.raises(InputError, match=message):
        StoredRun(run.path).export(tmp_path / "export", format="gguf")


def model_of(family, **settings):
    return Model(AutoConfig.for_model(family, **settings).to_dict())


@pytest.mark.parametrize(
    ("family", "settings", "key"),
    [
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 8}}, "beta_fast"),
        ("qwen2", {"rope_parameters": LLAMA3 | {"rope_type": "llama3"}}, "rope_type"),
        ("gemma2", {"query_pre_attn_scalar": 224}, "query_pre_attn_scalar"),
        ("gemma3_text", {"layer_types": ["full_attention"] * 26}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused(family, settings, key):
    model_of(family)
    with pytest.raises(InputError, match=f"this model's {key}; export without --format gguf"):
        model_of(family, **settings)


@pytest.mark.parametrize(
    ("family", "name"), [("gemma2", "lm_head.weight"), ("qwen3", "model.layers.0.self_attn.o_proj.bias")]
)
def test_a_weight_that_llama_cpp_would_not_use_is_refused(family, name):
    with pytest.raises(InputError, match=f"no place for this model's {name}"):
        model_of(family).tensors(Lazy.of({name: np.zeros(4, np.float32)}))


def test_another_architecture_is_refused():
    with pytest.raises(InputError, match="this model is a phi3"):
        model_of("phi3")


def test_a_sliding_window_that_llama_cpp_lacks_becomes_the_context(caplog):
    writer = gguf.GGUFWriter(None, "llama")
    model_of("mistral", sliding_window=512).add_settings(writer)
    assert writer.kv_data[0]["llama.context_length"].value == 512 and "A longer context" in caplog.text


def lower_case(described):
    described["normalizer"] = {"type": "Lowercase"}


def stripping(described):
    described["added_tokens"][3]["rstrip"] = True


def without_a_merge(described):
    del described["model"]["merges"][0]


def without_bytes(described):
    described["model"]["byte_fallback"] = False


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("gpt2", lower_case, "knows no rule"),
        ("qwen", stripping, "which has rstrip set"),
        ("gemma", without_a_merge, "would join"),
        ("llama2", without_bytes, "a token for every byte"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_split_otherwise_is_refused(tmp_path, kind, change, message):
    change(described := json.loads(TOKENIZERS[kind]().to_str()))
    (tmp_path / "tokenizer.json").write_text(json.dumps(described))
    with pytest.raises(InputError, match=message):
        Vocabulary(SubwordTokenizer(tmp_path / "tokenizer.json"), ROWS)


def prompts_of(folder, template, **keywords):
    tokenizer = SubwordTokenizer(save_tokenizer(TOKENIZERS["gpt2"](), folder, template) / "tokenizer.json")
    return Prompts(tokenizer, Vocabulary(tokenizer, ROWS), keywords, [3])


def test_the_template_keeps_the_runs_values_of_what_llama_cpp_passes(tmp_path):
    from jinja2 import Template

    writer = gguf.GGUFWriter(None, "llama")
    prompts_of(tmp_path, "{{ eos_token }} {{ enable_thinking }} {{ tone }}", enable_thinking=False, tone="dry").add_to(
        writer
    )
    template = Template(writer.kv_data[0]["tokenizer.chat_template"].value)
    assert template.render(eos_token="<|im_end|>", enable_thinking=True) == "</s> False dry"


def test_the_modelfile_has_the_templates_default_system_message(tmp_path):
    text = modelfile.text("model.gguf", prompts_of(tmp_path, TEMPLATES["chatml"]))
    assert r'{{ else }}{{ "<|im_start|>system\nBe helpful.<|im_end|>\n<|im_start|>user\n" }}' in text
    assert 'PARAMETER stop "<|im_end|>"' in text


def test_the_modelfile_moves_the_system_message_as_mistrals_template_does(tmp_path):
    text = modelfile.text("model.gguf", prompts_of(tmp_path, TEMPLATES["mistral"]))
    assert r'$last }}{{ if $.System }}{{ "" }}{{ $.System }}{{ "\n\n" }}' in text


def test_a_template_that_numbers_its_turns_gets_no_modelfile(tmp_path):
    template = "{% for message in messages %}{{ loop.index }}. {{ message.content }}{% endfor %}"
    assert modelfile.text("model.gguf", prompts_of(tmp_path, template)) is None
