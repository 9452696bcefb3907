"""The bodies of the OpenAI API's requests, and what the head is asked for. A field that is not here is refused."""

import json
import secrets
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from splitfl.data.text.messages import messages_of
from splitfl.inference.web import without_nulls
from splitfl.runtime.party.generation import MAX_TEXTS
from splitfl.transport.wire import splitfl_pb2 as pb

# Of a prompt and its answer together.
MAX_CONTEXT = 4096
MAX_SCHEMA_BYTES = 1 << 16
_MAX_TOOLS, _MAX_LOGPROBS, _MAX_BIASES, _MAX_DEPTH = 128, 20, 1024, 64
_DEFAULT_COMPLETION_TOKENS = 16
# An odd number, so that the choices of one request have different seeds.
_SEED_STRIDE = 0x9E3779B97F4A7C15
# Fields that cannot change the answer.
_INERT = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_INERT |= {"prompt_cache_key", "prompt_cache_retention"}
# Fields that are not offered: the values that ask for nothing, and the remedy for the others.
_NOT_OFFERED: dict[str, tuple[list[Any], str]] = {
    "functions": ([[]], "give them as tools"),
    "function_call": (["none"], "use tools and tool_choice"),
    "suffix": ([""], "write the model's own fill-in-the-middle tokens into the prompt"),
    "best_of": ([1], "ask for n choices with logprobs, and pick one"),
    "reasoning_effort": ([], "give the chat template's own keyword in chat_template_kwargs"),
    "modalities": ([["text"]], "leave it out, since the model writes only text"),
    "tools": ([[]], "use /v1/chat/completions"),
    "echo": ([False], "use /v1/completions"),
}
_OWN_KEYWORDS = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Id = Annotated[int, Field(ge=0, lt=2**32)]


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _check_size(schemas: Any) -> None:
    if len(_compact(schemas).encode()) > MAX_SCHEMA_BYTES:
        raise ValueError(f"should be at most {MAX_SCHEMA_BYTES:,} bytes of JSON")


def _check_depth(given: dict[str, Any]) -> None:
    level: list[Any] = [given]
    for _ in range(_MAX_DEPTH):
        inner = (value for one in level for value in (one.values() if isinstance(one, dict) else one))
        level = [value for value in inner if isinstance(value, dict | list)]
    if level:
        raise ValueError(f"the request should be nested at most {_MAX_DEPTH} deep")


class _Object(BaseModel, allow_inf_nan=False):
    """A key that is null counts as left out."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return without_nulls(given) if isinstance(given, dict) else given


class _CalledFunction(_Object):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(_Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(_Object):
    """Clients send an answer back with keys of their own, such as `annotations`, which are no part of the chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_offered(cls, given: Any) -> Any:
        if isinstance(given, dict) and (given.get("function_call") or given.get("role") == "function"):
            raise ValueError("function_call and the role function are not offered; use tool_calls and the role tool")
        if isinstance(given, dict) and given.get("audio"):
            raise ValueError("the model reads only text; leave out audio")
        return given

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("the model reads only text; leave out the other parts")
        return "".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _has_content(self) -> "_Message":
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a message in the role {self.role} needs a content")
        return self

    def as_sent(self) -> pb.Message:
        """With the keys that the same message has in training."""
        given = self.model_dump(
            exclude_none=True, exclude={"refusal"} if self.tool_calls else {"refusal", "tool_calls"}
        )
        (others,) = messages_of([given], "a message")
        role, content = others.pop("role"), others.pop("content", self.refusal)
        return pb.Message(
            role="system" if role == "developer" else role, content=content, others=_compact(others) if others else ""
        )


class _Function(_Object):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

    @field_validator("name")
    @classmethod
    def _is_a_name(cls, name: str) -> str:
        if not (len(name) <= 128 and name.isascii() and name.translate(str.maketrans("_.-", "aaa")).isalnum()):
            raise ValueError("should be at most 128 letters, digits, underscores, dots and dashes")
        return name

    @field_validator("parameters")
    @classmethod
    def _describe_an_object(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        if parameters.get("type", "object") != "object":
            raise ValueError('should have the type "object", with a property for each argument')
        return parameters


class _Tool(_Object):
    type: Literal["function"]
    function: _Function


class _Schema(_Object):
    body: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_its_schema(cls, given: Any) -> Any:
        if isinstance(given, dict):
            _check_size(given)
            if (given.get("type") == "json_schema") != bool(given.get("json_schema")) or given.get("schema"):
                raise ValueError('give a schema as {"type": "json_schema", "json_schema": {"schema": ...}}')
        return given

    def as_sent(self) -> str:
        if self.json_schema:
            return _compact(self.json_schema.body)
        return _compact({"type": "object"}) if self.type == "json_object" else ""


class _StreamOptions(_Object):
    include_usage: bool = False


class Asked(BaseModel, allow_inf_nan=False, extra="forbid"):
    default_tokens: ClassVar[int]

    max_tokens: Annotated[int, Field(ge=0, le=MAX_CONTEXT)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1, le=MAX_CONTEXT)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: _Id = 0
    seed: int = Field(default_factory=lambda: secrets.randbits(32))
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16), BeforeValidator(_one_or_many)
    ] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_TEXTS)] = 1
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1
    logit_bias: Annotated[dict[_Id, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=_MAX_BIASES)] = {}
    response_format: _ResponseFormat = _ResponseFormat()

    @model_validator(mode="before")
    @classmethod
    def _without_inert_fields(cls, given: dict[str, Any]) -> dict[str, Any]:
        _check_depth(given)
        unoffered = sorted(given.keys() & _NOT_OFFERED.keys() - cls.model_fields.keys())
        for key in unoffered:
            neutral, remedy = _NOT_OFFERED[key]
            if given[key] not in neutral:
                raise ValueError(f"{key} is not offered here; {remedy}")
        return {key: value for key, value in given.items() if key not in _INERT and key not in unoffered}

    def requests(self) -> list[pb.Generate]:
        """One for each choice: `n` for the first prompt, then `n` for the next."""
        sampling = {"temperature", "top_p", "top_k", "stop", "logit_bias"}
        sampling |= {"frequency_penalty", "presence_penalty", "repetition_penalty"}
        shared: dict[str, Any] = self.model_dump(include=sampling) | {
            "max_tokens": self.max_completion_tokens
            or (self.default_tokens if self.max_tokens is None else self.max_tokens),
            "max_context": MAX_CONTEXT,
            "json_schema": self.response_format.as_sent(),
        }
        seeds = [(self.seed + choice * _SEED_STRIDE) % 2**64 for choice in range(self.n)]
        return [pb.Generate(seed=seed, **shared, **prompt) for prompt in self._prompts() for seed in seeds]

    def _prompts(self) -> list[dict[str, Any]]:
        """For each, the other fields of its request."""
        raise NotImplementedError


class Completion(Asked):
    default_tokens = _DEFAULT_COMPLETION_TOKENS

    prompt: list[Any]
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=_MAX_LOGPROBS)] | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_a_batch(cls, given: Any) -> list[Any]:
        def is_prompt(one: Any) -> bool:
            if isinstance(one, list):
                return bool(one) and all(type(id_) is int and 0 <= id_ < 2**32 for id_ in one)
            return isinstance(one, str)

        if is_prompt(given):
            return [given]
        if not (isinstance(given, list) and given and all(map(is_prompt, given))):
            raise ValueError("should be a text, a list of token ids, or a list of either")
        return given

    @field_validator("logprobs", mode="before")
    @classmethod
    def _off_if_false(cls, given: Any) -> Any:
        return None if given is False else given

    @model_validator(mode="after")
    def _fits_one_batch(self) -> "Completion":
        if len(self.prompt) * self.n > MAX_TEXTS:
            raise ValueError(f"the prompts times n should be at most {MAX_TEXTS}; send several requests")
        return self

    def _prompts(self) -> list[dict[str, Any]]:
        shared = {"echo": self.echo, "logprobs": self.logprobs}
        return [shared | {"prompt" if isinstance(one, str) else "prompt_ids": one} for one in self.prompt]


class Chat(Asked):
    default_tokens = MAX_CONTEXT

    messages: Annotated[list[_Message], Field(min_length=1)]
    # The template is given them as they came, since the order of their keys shows in the prompt.
    tools: Annotated[list[dict[str, Any]], Field(max_length=_MAX_TOOLS)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=_MAX_LOGPROBS)] = 0
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        _check_size(tools)
        if any(tool.get("type") != "function" for tool in tools):
            raise ValueError('only tools of the type "function" are offered')
        if len({_Tool.model_validate(tool).function.name for tool in tools}) < len(tools):
            raise ValueError("two of them have the same name; rename one")
        return tools

    @field_validator("chat_template_kwargs")
    @classmethod
    def _are_the_users(cls, keywords: dict[str, Any]) -> dict[str, Any]:
        for key in _OWN_KEYWORDS:
            if key in keywords:
                raise ValueError(f"{key} cannot be set here; leave it out")
        return keywords

    @model_validator(mode="after")
    def _fields_agree(self) -> "Chat":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs; set that to true")
        if self.tool_choice == "required" and not self.tools:
            raise ValueError("tool_choice requires a call, and there is no tool; add tools")
        if self.tool_choice not in ("none", "auto", "required") and not self._chosen_tool():
            raise ValueError('tool_choice should be "none", "auto" or "required", or name a function that is in tools')
        return self

    def _chosen_tool(self) -> str:
        names = (tool["function"]["name"] for tool in self.tools)
        return next(
            (name for name in names if self.tool_choice == {"type": "function", "function": {"name": name}}), ""
        )

    def _prompts(self) -> list[dict[str, Any]]:
        keywords, chosen = self.chat_template_kwargs, self._chosen_tool()
        if self.tools and self.tool_choice != "none":
            keywords = keywords | {"tools": self.tools}
        fields = {
            "messages": [message.as_sent() for message in self.messages],
            "keywords": _compact(keywords) if keywords else "",
            "must_call": bool(chosen) or self.tool_choice == "required",
            "tool_name": chosen,
            "single_call": bool(chosen) or not self.parallel_tool_calls,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        return [fields]
