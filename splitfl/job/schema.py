"""Every configuration key, with its type and default. The defaults are the demo job; see also `planning.settling`."""

import io
import re
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from splitfl.job.attestation import Attestation
from splitfl.job.dp import Dp
from splitfl.job.names import COORDINATOR, OWNER, OWNER_NAME, PARTY_ROLES, PROVIDER, default_port, owner_of, role_of
from splitfl.job.section import (
    Adjustable,
    Amount,
    AnyCase,
    Count,
    Fraction,
    Paths,
    Positive,
    Section,
    Shared,
    Trait,
    Whole,
    listed,
    lower,
    short_for,
)

# The `model.adapter_digest` of a run that began before splitfl read adapters. Its weights are the base's alone.
IGNORED_ADAPTER = "ignored"
DEFAULT_STEPS = 400
TABULAR, SCORECARD, TRANSFORMERS, CAUSAL_LM = "tabular", "scorecard", "transformers", "causal-lm"
_FAMILIES = ("pangu", "gpt2", "llama", "mistral", "qwen2", "qwen3", TABULAR, SCORECARD, TRANSFORMERS)
OBJECTIVES = SFT, DPO, KTO, GRPO = "sft", "dpo", "kto", "grpo"
# What other sites are told in place of the name of the user's own loss.
OWN_LOSS = "custom"
FUNCTION_NAME = r"\w+(\.\w+)*:\w+"
SCORECARD_ROUNDS = 3
MAX_BACKBONES, MAX_OWNERS = 64, 256


def _augmentations(value: Any) -> Any:
    if isinstance(value, bool):
        return ["crop", "flip", "color"] if value else []
    return listed(value)


def _adapter_digest(value: str) -> str:
    if value != IGNORED_ADAPTER and not re.fullmatch(r"[0-9a-f]{16}", value):
        raise ValueError("is for splitfl to set; name an adapter in model.pretrained")
    return value


def _address(value: str) -> str:
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", value, re.ASCII)
    if not match or not 0 < int(match[2]) < 65536:
        raise ValueError("should be HOST:PORT, such as 127.0.0.1:7401")
    return value


def _family(value: str) -> str:
    if value.strip().lower() in _FAMILIES:
        return value.strip().lower()
    if not re.fullmatch(FUNCTION_NAME, value):
        raise ValueError(f"should be {', '.join(_FAMILIES)}, or package.module:factory")
    return value


def _function(value: str) -> str:
    if not re.fullmatch(FUNCTION_NAME, value):
        raise ValueError("should be package.module:function")
    return value


def _objective(value: str) -> str:
    if lower(value) in (*OBJECTIVES, OWN_LOSS):
        return lower(value)
    if not re.fullmatch(FUNCTION_NAME, value):
        raise ValueError(f"should be {', '.join(OBJECTIVES)}, or package.module:function")
    return value


def _task(value: str) -> str:
    if not re.fullmatch(r"[\w-]{1,40}", value, re.ASCII):
        raise ValueError("should be a task's name, such as causal-lm or text-classification")
    return value


def _codec(value: str) -> str:
    value = value.replace(" ", "")
    if not re.fullmatch(r"raw|fp16|bf16|q8|q4|min_max:[1-8]|entropy:(1\.[5-9]|[2-5](\.\d)?)", value):
        raise ValueError(
            "should be raw, fp16, bf16, q8, q4, entropy:BITS with 1.5 to 5.9 bits, or min_max:BITS with 1 to 8 bits"
        )
    return value


def _switched_drafts(value: Any) -> Any:
    if isinstance(value, bool):
        return "prompt" if value else "none"
    return value


def _party_name(value: str) -> str:
    if role_of(value) not in PARTY_ROLES or owner_of(value):
        raise ValueError("should be embedding, backbone, head, or one backbone of a chain, such as backbone-2")
    return value


def _owner_name(value: str) -> str:
    if not re.fullmatch(OWNER_NAME, value, re.ASCII):
        raise ValueError("an owner's name should be up to 40 letters, digits, - and _")
    if role_of(value) or value in (OWNER, PROVIDER, COORDINATOR, "ca"):
        raise ValueError("splitfl uses that name itself; give the owner another")
    return value


def _pattern(value: str) -> str:
    try:
        re.compile(value)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"is no regular expression: {error}") from None
    return value


def _encoding(value: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), value)
    except (LookupError, ValueError):
        raise ValueError("should be the name of a text encoding, such as cp1252, utf-16 or gb18030") from None
    return value


ColumnNames = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
KeyColumns = Annotated[ColumnNames, Field(min_length=1)]
ColumnTypes = dict[str, Annotated[Literal["number", "date", "category", "ignore"], AnyCase]]
DateOrder = Annotated[Literal["dmy", "mdy"], AnyCase]
Encoding = Annotated[str, AnyCase, AfterValidator(_encoding)]
# YAML reads `true` as a switch, and a class may have that name.
ClassName = Annotated[str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)]
Address = Annotated[str, AfterValidator(_address)]
Codec = Annotated[str, AnyCase, AfterValidator(_codec)]
OwnerName = Annotated[str, AfterValidator(_owner_name)]
SiteNames = Annotated[
    list[Annotated[str, AnyCase]],
    BeforeValidator(lambda value: [] if value is None else listed(value)),
    AfterValidator(lambda names: sorted(set(names))),
]
PartyNames = Annotated[
    list[Annotated[str, AnyCase, AfterValidator(_party_name)]],
    BeforeValidator(listed),
    AfterValidator(lambda names: sorted(set(names))),
]


Activation = Literal["fast_gelu", "gelu_tanh", "gelu", "silu", "relu"]
ACTIVATIONS = get_args(Activation)
ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
# Which tasks there are is for `tasks.registry` to say.
Task = Annotated[str, AnyCase, AfterValidator(_task)]
Augmentations = Annotated[
    list[Annotated[Literal["crop", "flip", "color"], AnyCase]],
    BeforeValidator(_augmentations),
]


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


class Model(Section):
    """What is left at None comes from the pretrained weights, or else from `splitfl.models.resolve`."""

    family: Shared[Annotated[str, AfterValidator(_family)] | None] = None
    task: Annotated[Shared[Task | None], Trait.FROM_DATA] = None
    classes: Annotated[list[str], Field(min_length=1)] | None = None
    problem_type: Annotated[ProblemType, AnyCase] | None = None
    options: Annotated[Shared[dict[str, JsonValue] | None], Trait.OPEN] = None
    # splitfl sets it, from the pretrained model's config.json.
    hub_config: Annotated[Shared[dict[str, JsonValue] | None], Trait.FROM_DATA, Trait.OPEN] = None
    pretrained: str | None = None
    revision: str | None = None
    # splitfl sets it, so that no party runs a base without the adapter that another has.
    adapter_digest: Shared[Annotated[str, AfterValidator(_adapter_digest)] | None] = None
    leave_out: Shared[Paths | None] = None
    vocab_size: Annotated[Shared[Count | None], Trait.FROM_DATA] = None
    hidden_size: Shared[Count | None] = None
    num_layers: Shared[Count | None] = None
    num_heads: Shared[Count | None] = None
    ffn_hidden_size: Shared[Count | None] = None
    max_positions: Annotated[Shared[Count | None], Trait.FROM_DATA] = None
    activation: Shared[Annotated[Activation, AnyCase] | None] = None
    tie_embeddings: Shared[bool | None] = None
    norm_eps: Shared[Positive | None] = None
    num_kv_heads: Shared[Count | None] = None
    head_size: Shared[Count | None] = None
    rope_theta: Shared[Positive | None] = None
    rope_scaling: Annotated[Shared[dict[str, JsonValue] | None], Trait.OPEN] = None
    attention_bias: Shared[bool | None] = None
    mlp_bias: Shared[bool | None] = None
    sliding_window: Shared[Whole | None] = None
    full_attention_layers: Shared[list[Whole] | None] = None
    pad_id: Shared[Whole | None] = None
    dropout: Shared[Fraction] = 0.0
    embedding_blocks: Annotated[Shared[Whole], Trait.SHAPE] = 0
    head_blocks: Annotated[Shared[Whole], Trait.SHAPE] = 0
    backbones: Annotated[Shared[Annotated[Whole, Field(le=MAX_BACKBONES)]], Trait.TOPOLOGY] = 1
    added_tokens: Annotated[list[Annotated[Whole, Field(lt=2**24)]], Field(max_length=1 << 14)] | None = None

    @property
    def ignores_adapter(self) -> bool:
        return self.adapter_digest == IGNORED_ADAPTER

    @property
    def is_custom(self) -> bool:
        """The user's own modules, as opposed to a built-in language model."""
        return ":" in (self.family or "")

    @property
    def transformers_settings(self) -> dict[str, Any]:
        """What transformers builds the model from."""
        return (self.hub_config or {}) | (self.options or {})

    @property
    def is_tabular(self) -> bool:
        """The network or the scorecard. Both read a table."""
        return self.family in (TABULAR, SCORECARD)

    @property
    def is_scorecard(self) -> bool:
        return self.family == SCORECARD


class Lora(Section):
    rank: Shared[Whole] = 0
    alpha: Shared[Positive | None] = None
    dropout: Shared[Fraction] = 0.0
    targets: Shared[Paths | None] = None
    parties: Shared[PartyNames] = ["backbone", "embedding", "head"]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0


class Data(Section):
    train: Paths | None = None
    eval: Paths | None = None
    tokenizer: str | None = None
    seq_length: Annotated[Shared[Count], Trait.SHAPE] = 32
    eod_id: Whole | None = None
    eod_reset: Shared[bool] = True
    shuffle: Shared[bool] = True
    cache_dir: str | None = None
    labels: KeyColumns = ["labels"]
    image_size: Shared[tuple[Count, Count] | None] = None
    image_processor: Annotated[dict[str, JsonValue] | None, Trait.OPEN] = None
    augment: Augmentations | None = None
    eval_fraction: Annotated[Annotated[Amount, Field(le=0.5)] | None, Trait.KEPT] = None
    columns: Annotated[dict[Annotated[str, AnyCase], str | None] | None, Trait.OPEN] = None
    id: KeyColumns | None = None
    features: ColumnNames | None = None
    types: Annotated[ColumnTypes | None, Trait.OPEN] = None
    decimal: Literal[".", ","] | None = None
    date_order: DateOrder | None = None
    unchecked: ColumnNames | None = None
    encoding: Encoding | None = None
    positive: ClassName | None = None
    threshold: Annotated[Positive, Field(lt=1)] | None = None
    weight: str | None = None
    split_by: str | None = None
    explain: bool | ColumnNames | None = None
    source_language: str | None = None
    target_language: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: Annotated[
        dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], JsonValue] | None, Trait.OPEN
    ] = None


class Owner(Section):
    """What takes the place of the same keys of `data` at one owner."""

    train: Paths | None = None
    eval: Paths | None = None
    columns: Annotated[dict[Annotated[str, AnyCase], str | None] | None, Trait.OPEN] = None
    id: KeyColumns | None = None
    labels: KeyColumns | None = None
    features: ColumnNames | None = None
    types: Annotated[ColumnTypes | None, Trait.OPEN] = None
    decimal: Literal[".", ","] | None = None
    date_order: DateOrder | None = None
    unchecked: ColumnNames | None = None
    encoding: Encoding | None = None
    weight: str | None = None
    split_by: str | None = None
    explain: bool | ColumnNames | None = None


class Federation(Section):
    by: Shared[Annotated[Literal["rows", "columns"], AnyCase]] = "rows"
    ends: Shared[Annotated[Literal["shared", "averaged", "private"], AnyCase]] = "shared"
    average_every: Adjustable[Count] = 10
    min_owners: Adjustable[Count | None] = None

    def averages_at(self, step: int) -> bool:
        return self.ends == "averaged" and step % self.average_every == 0


class Train(Section):
    steps: Annotated[Adjustable[Whole | None], Trait.KEPT, Trait.SCHEDULE] = None
    epochs: Annotated[Adjustable[Positive | None], Trait.SCHEDULE] = None
    batch_size: Annotated[Shared[Count], Trait.SHAPE] = 16
    micro_batches: Annotated[Adjustable[Count], Trait.SHAPE] = 1
    eval_every: Annotated[Adjustable[Whole], Trait.SCHEDULE] = 100
    checkpoint_every: Adjustable[Whole] = 100
    keep_checkpoints: Adjustable[Count] = 3
    frozen: Annotated[Shared[PartyNames], Trait.MODEL] = []
    early_stopping: Annotated[Whole, Trait.SCHEDULE] = 0
    validation_fraction: Shared[Annotated[Amount, Field(le=0.5)]] = 0.0
    objective: Annotated[Shared[Annotated[str, AfterValidator(_objective)] | None], Trait.KEPT, Trait.SHAPE] = None
    beta: Shared[Amount | None] = None
    rewards: Annotated[list[Annotated[str, AfterValidator(_function)]], BeforeValidator(listed)] = []
    group_size: Shared[Annotated[Count, Field(ge=2, le=256)]] = 8
    max_new_tokens: Shared[Count] = 128
    report_to: Annotated[list[Annotated[Literal["mlflow", "wandb"], AnyCase]], BeforeValidator(listed)] = []

    @model_validator(mode="after")
    def _check(self) -> "Train":
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give train.steps or train.epochs, not both")
        if self.rewards and self.objective not in (None, GRPO):
            raise ValueError("train.rewards are for train.objective: grpo; remove one of them")
        if self.beta == 0 and self.objective in (DPO, KTO):
            raise ValueError(f"{self.objective} learns nothing at a train.beta of 0; raise it, or leave it unset")
        if self.micro_batches > self.batch_size:
            raise ValueError(
                f"train.micro_batches ({self.micro_batches}) cannot exceed train.batch_size ({self.batch_size})"
            )
        return self

    @property
    def is_supervised(self) -> bool:
        return self.objective in (None, SFT)

    @property
    def usual_beta(self) -> float:
        return 0.1 if self.objective in (DPO, KTO) else 0.0

    @property
    def has_own_loss(self) -> bool:
        return self.objective not in (None, *OBJECTIVES)

    @property
    def has_length(self) -> bool:
        return self.steps is not None or self.epochs is not None

    @property
    def evaluation_size(self) -> int:
        """The rows of the largest training micro-batch, which are known to fit."""
        return -(-self.batch_size // self.micro_batches)


class Optimizer(Section):
    type: Shared[Annotated[Literal["adamw", "sgd"], AnyCase]] = "adamw"
    lr: Shared[Amount] = 3e-3
    end_lr: Adjustable[Amount] = 0.0
    schedule: Adjustable[Annotated[Literal["cosine", "polynomial", "step", "constant"], AnyCase]] = "cosine"
    warmup_steps: Annotated[Adjustable[Whole], Trait.SCHEDULE] = 20
    # Not derived from train.steps, so that a run which is extended gives the result of one that was longer at once.
    decay_steps: Annotated[Adjustable[Count], Trait.SCHEDULE] = 200_000
    power: Adjustable[Positive] = 1.0
    step_size: Adjustable[Count] = 1000
    gamma: Adjustable[Annotated[Positive, Field(le=1)]] = 0.1
    momentum: Shared[Fraction] = 0.9
    nesterov: Shared[bool] = False
    ema_decay: Shared[Fraction] = 0.0
    ema_bias_correction: Shared[bool] = False
    betas: Shared[tuple[Fraction, Fraction]] = (0.9, 0.95)
    eps: Shared[Positive] = 1e-8
    weight_decay: Shared[Amount | None] = None
    decay_final_norm: Shared[bool] = False
    bias_correction: Shared[bool] = True
    clip_norm: Shared[Amount | None] = 1.0
    clip_scope: Shared[Annotated[Literal["model", "party"], AnyCase]] = "model"

    @property
    def decay(self) -> float:
        """SGD adds it to the gradient, where AdamW's usual 0.1 would swamp all else."""
        if self.weight_decay is not None:
            return self.weight_decay
        return 0.1 if self.type == "adamw" else 0.0


class Wire(Section):
    activations: Adjustable[Codec] = "raw"
    gradients: Adjustable[Codec] = "raw"
    in_flight: Adjustable[Count | None] = None

    @property
    def max_in_flight(self) -> int:
        return self.in_flight or 32


class EmbeddingDp(Section):
    # None: the signs alone, with no flips.
    eps: Shared[Amount | None] = None


class Gaussian(Section):
    clip: Shared[Annotated[Amount, Field(ge=1e-20, le=1e15)]]
    noise: Shared[Annotated[Amount, Field(le=1e15)]] = 0.0


MaskKind = Literal[
    "account",
    "address",
    "birth_date",
    "card",
    "email",
    "iban",
    "ip",
    "name",
    "national_id",
    "password",
    "phone",
    "token",
]


class Mask(Section):
    detect: Annotated[
        list[Annotated[MaskKind, AnyCase]],
        BeforeValidator(listed),
        AfterValidator(lambda kinds: sorted(set(kinds))),
    ] = list(get_args(MaskKind))
    terms: str | None = None
    patterns: Annotated[list[Annotated[str, AfterValidator(_pattern)]], BeforeValidator(listed)] = []
    keep: Annotated[list[Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]], BeforeValidator(listed)] = []
    regions: Annotated[
        list[Annotated[str, AfterValidator(str.upper)]], Field(min_length=1), BeforeValidator(listed)
    ] = [
        "US",
        "GB",
    ]
    model: str | None = "dslim/bert-base-NER"
    table: str | None = None


class Narrow(Section):
    width: Shared[Annotated[Count, Field(ge=2, le=4096)]]
    penalty: Shared[Amount] = 0.3


class MaxRecovered(Section):
    data: Annotated[Amount, Field(le=1)] | None = None
    secrets: Annotated[Amount, Field(le=1)] | None = None

    @model_validator(mode="after")
    def _check(self) -> "MaxRecovered":
        if self.data is None and self.secrets is None:
            raise ValueError("privacy.max_recovered should be a share from 0 to 1, or {secrets: SHARE}")
        return self


class Privacy(Section):
    trust: SiteNames = []
    mask: Annotated[Mask | None, BeforeValidator(lambda v: ({} if v else None) if isinstance(v, bool) else v)] = None
    narrow: Shared[Annotated[Narrow | None, short_for("width")]] = None
    warmup_steps: Whole = 0
    max_recovered: Annotated[MaxRecovered | None, short_for("data")] = None
    dp: Shared[Annotated[Dp | None, short_for("epsilon")]] = None
    attestation: Annotated[Attestation | None, short_for("measurements")] = None
    embedding_dp: Shared[EmbeddingDp | None] = None
    activations: Shared[Gaussian | None] = None
    gradients: Shared[Gaussian | None] = None
    secret_init: Shared[bool] = False
    # By columns it is true unless it is set: see `Config`.
    labels: Shared[bool] = False

    @model_validator(mode="after")
    def _check(self) -> "Privacy":
        if self.embedding_dp and self.activations:
            raise ValueError("give privacy.embedding_dp or privacy.activations, not both")
        return self

    @property
    def needs_secret(self) -> bool:
        return bool(self.embedding_dp or self.activations or self.gradients or self.secret_init or self.dp)


class LossScale(Section):
    initial: Shared[Annotated[Amount, Field(ge=1, le=3e38)]] = 1024.0
    factor: Shared[Annotated[Amount, Field(gt=1)]] = 2.0
    window: Shared[Count] = 1000
    dynamic: Shared[bool] = True


class Tls(Section):
    ca: str
    cert: str
    key: str


class NodeConfig(Section):
    address: Address | None = None
    listen: Address | None = None
    health: Address | None = None
    metrics: Address | None = None
    tls: Tls | None = None
    certificate_name: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]*$"), AnyCase] | None = None
    allow_plaintext: bool = False
    via_proxy: bool = False


class PartyConfig(NodeConfig):
    engine: Shared[Annotated[Literal["mindspore", "torch", "tensorflow"], AnyCase]] = "mindspore"
    device: Annotated[Literal["cpu", "gpu", "ascend"], AnyCase] = "cpu"
    precision: Shared[Annotated[Literal["fp32", "fp16", "bf16"], AnyCase]] = "fp32"
    loss_scale: Shared[LossScale | None] = None
    recompute: Shared[bool] = False
    reduce: Annotated[Literal["auto", "step", "micro_batch"], AnyCase] = "auto"
    threads: Count | None = None
    max_cut_bytes: Whole = 1 << 30
    seed: Shared[Whole | None] = None
    shared_weights: str | None = None
    frozen_precision: Shared[Annotated[Literal["fp32", "bf16", "int8", "nf4"], AnyCase] | None] = None
    device_id: Whole | None = None
    deterministic: bool | None = None


class Parties(Section):
    """Each role's settings. A key of any other name holds what one party has in place of its role's."""

    model_config = ConfigDict(extra="allow")

    scheduler: NodeConfig = NodeConfig()
    embedding: PartyConfig = PartyConfig()
    backbone: PartyConfig = PartyConfig()
    head: PartyConfig = PartyConfig()

    @property
    def named(self) -> dict[str, Any]:
        return self.model_extra or {}

    def of(self, name: str) -> Any:
        shared = getattr(self, str(role_of(name)))
        if not self.named.get(name):
            return shared
        return PartyConfig.model_validate(_merged(shared.model_dump(exclude_unset=True), self.named[name]))


class Timeouts(Section):
    wait: Positive = 600.0
    liveness: Annotated[Amount, Field(ge=1, le=86_400)] = 30.0
    hang: Annotated[Amount, Field(ge=1)] = 600.0
    busy: Annotated[Amount, Field(ge=1, le=1e8)] = 7200.0


class Service(Section):
    """The provider's service, which runs the backbones."""

    address: Address
    job: Annotated[str, Field(pattern=rf"^({OWNER_NAME}/)?{OWNER_NAME}$"), AnyCase] | None = None
    kit: str | None = None
    # splitfl sets these two.
    exports: bool = True
    session: str | None = None


class Generation(Section):
    """The owner's. What is left at None follows from the job's privacy: see `runtime.party.drafts`."""

    drafts: Annotated[str, Field(min_length=1), BeforeValidator(_switched_drafts)] | None = None
    prefix_cache: bool | None = None


class Origins(Section):
    """Where a job's values come from. splitfl sets it."""

    # The keys that the user set. A continued run keeps the values of all others.
    given: list[str] | None = None
    # Those of them that were just `true`, which splitfl spelled out.
    shorthands: list[str] = []
    # Unset keys whose values this process leaves to another one.
    pending: list[str] = []


class Config(Section):
    seed: Shared[Whole] = 0
    model: Annotated[Shared[Model], Trait.MODEL] = Model()
    lora: Annotated[Shared[Lora], Trait.MODEL] = Lora()
    data: Shared[Data] = Data()
    owners: Annotated[
        Annotated[dict[OwnerName, Owner], Field(min_length=1, max_length=MAX_OWNERS)] | None,
        Trait.ADJUSTABLE,
        Trait.TOPOLOGY,
        Trait.WIRING,
    ] = None
    federation: Annotated[Shared[Federation], Trait.TOPOLOGY] = Federation()
    train: Annotated[Shared[Train], Trait.SCHEDULER] = Train()
    optimizer: Annotated[Shared[Optimizer], Trait.SCHEDULER] = Optimizer()
    wire: Shared[Wire] = Wire()
    privacy: Annotated[Shared[Privacy], Trait.MODEL] = Privacy()
    parties: Annotated[Parties, Trait.WIRING] = Parties()
    generation: Annotated[Generation, Trait.WIRING] = Generation()
    timeouts: Annotated[Timeouts, Trait.WIRING] = Timeouts()
    mirror: Annotated[str | None, Trait.WIRING] = None
    provider: Annotated[Service | None, Trait.WIRING] = None
    origins: Annotated[Origins, Trait.WIRING] = Origins()

    @model_validator(mode="before")
    @classmethod
    def _protect_labels(cls, tree: dict[str, Any]) -> dict[str, Any]:
        federation, privacy = tree.get("federation"), tree.get("privacy", {})
        if isinstance(federation, dict) and isinstance(privacy, dict) and lower(federation.get("by")) == "columns":
            return tree | {"privacy": {"labels": True} | privacy}
        return tree

    @model_validator(mode="after")
    def _check(self) -> "Config":
        if not self.owners and self.federation != Federation():
            raise ValueError("federation needs owners, such as owners: {north: {train: FILE}, south: {train: FILE}}")
        if self.owners and self.data.train:
            raise ValueError("with owners, give each its owners.NAME.train in place of data.train")
        if self.owners and (self.federation.min_owners or 0) > len(self.owners):
            raise ValueError(f"federation.min_owners is more than the job's {len(self.owners)} owners")
        self._check_privacy()
        self._check_table()
        if not self.model.backbones:
            self._check_no_provider()
        if self.by_columns:
            self._check_columns()
        elif self.privacy.labels:
            raise ValueError("privacy.labels is for federation.by: columns; against a provider, use privacy.gradients")
        elif self.owners and self.privacy.secret_init and self.federation.ends != "private":
            raise ValueError(
                "privacy.secret_init would give each owner other first weights; set the same parties.embedding.seed and"
                " parties.head.seed at every owner instead"
            )
        return self

    def _check_privacy(self) -> None:
        privacy, model = self.privacy, self.model
        if privacy.mask and (model.is_custom or model.is_tabular):
            raise ValueError("privacy.mask is for text; leave a table's identifying columns out with data.types")
        if privacy.narrow and model.is_custom:
            raise ValueError(
                "privacy.narrow is for classifiers and tables; your own model has the cut that you give it"
            )
        if privacy.dp and not self.train.is_supervised:
            raise ValueError("privacy.dp covers only train.objective: sft; set that, or remove privacy.dp")
        if self.by_columns and (privacy.warmup_steps or privacy.max_recovered):
            raise ValueError(
                "privacy.warmup_steps and privacy.max_recovered run the whole job at one owner, and by columns no owner"
                " has both the labels and all columns"
            )
        if privacy.warmup_steps and len(self.owners or ()) > 1 and self.federation.ends != "private":
            raise ValueError("privacy.warmup_steps gives each owner other first weights; set federation.ends: private")

    def _check_table(self) -> None:
        sources = [self.data, *(self.owners or {}).values()]
        given = [f"data.{key}" for key in ("weight", "split_by") if any(getattr(one, key) for one in sources)]
        if self.train.validation_fraction:
            given.append("train.validation_fraction")
        if given and self.privacy.dp:
            raise ValueError(f"with {given[0]}, a record would count for more than privacy.dp allows; remove one")
        if self.data.threshold:
            given.append("data.threshold")
        if given and not self.model.is_tabular:
            raise ValueError(f"{given[0]} is for model.family: tabular or scorecard")
        if self.model.is_scorecard:
            self._check_scorecard()

    def _check_scorecard(self) -> None:
        if not self.by_columns:
            raise ValueError("model.family: scorecard needs owners, and federation.by: columns")
        unused = {
            "privacy.labels: false": not self.privacy.labels,
            "privacy.narrow": self.privacy.narrow,
            "privacy.activations": self.privacy.activations,
            "privacy.gradients": self.privacy.gradients,
            "privacy.embedding_dp": self.privacy.embedding_dp,
            "model.backbones": self.model.backbones > 1,
            "model.pretrained": self.model.pretrained,
            "train.epochs": self.train.epochs,
            "train.frozen": self.train.frozen,
            "train.validation_fraction": self.train.validation_fraction,
        }
        for key, is_set in unused.items():
            if is_set:
                raise ValueError(f"{key} is for a network, and does not apply to a scorecard; remove it")
        if (self.train.steps or 0) > SCORECARD_ROUNDS:
            raise ValueError(f"a scorecard's train.steps are its rounds, of which it has at most {SCORECARD_ROUNDS}")

    def _check_no_provider(self) -> None:
        if self.by_columns:
            raise ValueError(
                "by columns there is no provider, and the labels' owner runs the backbone; remove model.backbones"
            )
        defences = (
            "narrow",
            "warmup_steps",
            "max_recovered",
            "attestation",
            "embedding_dp",
            "activations",
            "gradients",
        )
        given = [f"privacy.{key}" for key in defences if getattr(self.privacy, key)]
        if self.provider:
            given.append("provider")
        if given:
            raise ValueError(f"{given[0]} is for a job with a provider, and model.backbones is 0; remove one of them")
        if self.parties.backbone.device != "cpu" and self.parties.head.device == "cpu":
            raise ValueError("with model.backbones: 0 the head holds the blocks; set parties.head.device")

    def _check_columns(self) -> None:
        owners = self.owners or {}
        labelled = [name for name, owner in owners.items() if owner.labels]
        if len(labelled) != 1:
            raise ValueError(
                "by columns, exactly one owner has the labels, as in owners.NAME.labels: COLUMN;"
                f" here {' and '.join(labelled) or 'none'} has them"
            )
        bare = [name for name, owner in owners.items() if owner.features == []]
        if bare and (bare != labelled or len(owners) == 1):
            raise ValueError("features can be empty only at the labels' owner, and only if it has a partner")
        if self.federation != Federation(by="columns"):
            raise ValueError("federation.ends, average_every and min_owners are for federation.by: rows")
        if not (self.model.is_tabular or self.model.is_custom):
            raise ValueError("federation.by: columns needs model.family: scorecard or tabular, or a model of your own")

    @property
    def by_columns(self) -> bool:
        return self.federation.by == "columns"

    @property
    def labels_owner(self) -> str | None:
        """By columns, the one that has the labels."""
        return next((name for name, owner in (self.owners or {}).items() if owner.labels and self.by_columns), None)

    @property
    def keeps_other_weights(self) -> bool:
        """Whether the model is not the last weights, but their moving average or the best ones."""
        return bool(self.optimizer.ema_decay or self.train.validation_fraction)

    @property
    def is_explainable(self) -> bool:
        """A row is explained by its variants. Each would be sent with noise of its own, to be averaged away."""
        return self.model.is_tabular and not (self.privacy.activations or self.privacy.embedding_dp)

    def ends_differ(self, just_averaged: bool) -> bool:
        """Whether each owner has a model of its own."""
        is_one = self.federation.ends == "shared" or (just_averaged and not self.keeps_other_weights)
        return len(self.owners or ()) > 1 and not is_one

    def as_read_by(self, owner: str | None) -> "Config":
        """With that owner's files under `data`. A `data.eval` is for every owner, and so are the labels' names."""
        if not (owner and self.owners):
            return self
        own = self.owners[owner].model_dump(exclude_none=True, exclude={"eval"} if self.data.eval else None)
        own |= {"labels": self.owners[self.labels_owner].labels} if self.labels_owner else {}
        return self.model_copy(update={"data": self.data.model_copy(update=own)})

    def node(self, name: str) -> NodeConfig:
        """The local settings of a party or of the scheduler."""
        return self.parties.of(name)

    def party(self, name: str) -> PartyConfig:
        return self.parties.of(name)

    def address(self, name: str) -> str:
        """What others dial to reach `name`."""
        return self.node(name).address or f"127.0.0.1:{default_port(name)}"

    def bound_address(self, name: str) -> str:
        return self.node(name).listen or self.address(name)

    def certificate_name(self, name: str) -> str:
        return self.node(name).certificate_name or name

    def party_seed(self, name: str) -> int:
        own = self.party(name).seed
        return self.seed if own is None else own
