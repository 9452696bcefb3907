from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Submission(_message.Message):
    __slots__ = ("job", "fingerprint", "model", "revision", "requested_settings", "run_id")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class RequestedSettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    JOB_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    REQUESTED_SETTINGS_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    job: str
    fingerprint: _containers.ScalarMap[str, str]
    model: str
    revision: str
    requested_settings: _containers.ScalarMap[str, str]
    run_id: str
    def __init__(self, job: _Optional[str] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., model: _Optional[str] = ..., revision: _Optional[str] = ..., requested_settings: _Optional[_Mapping[str, str]] = ..., run_id: _Optional[str] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("job", "session", "owners", "party", "step", "file")
    JOB_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    OWNERS_FIELD_NUMBER: _ClassVar[int]
    PARTY_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    job: str
    session: str
    owners: _containers.RepeatedScalarFieldContainer[str]
    party: str
    step: int
    file: str
    def __init__(self, job: _Optional[str] = ..., session: _Optional[str] = ..., owners: _Optional[_Iterable[str]] = ..., party: _Optional[str] = ..., step: _Optional[int] = ..., file: _Optional[str] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("name", "state", "reason", "exports", "memory", "disk", "bytes", "seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    EXPORTS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    state: str
    reason: str
    exports: bool
    memory: int
    disk: int
    bytes: int
    seconds: float
    def __init__(self, name: _Optional[str] = ..., state: _Optional[str] = ..., reason: _Optional[str] = ..., exports: _Optional[bool] = ..., memory: _Optional[int] = ..., disk: _Optional[int] = ..., bytes: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class Jobs(_message.Message):
    __slots__ = ("jobs", "models")
    JOBS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[Job]
    models: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, jobs: _Optional[_Iterable[_Union[Job, _Mapping]]] = ..., models: _Optional[_Iterable[str]] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("quorum_id", "step", "micro_batch", "hello", "abort", "ping", "pong", "invite", "begin", "train", "decision", "evaluate", "save", "release", "finish", "generate", "average", "owner_update", "compare", "ask_budget", "calibrate", "keep_best", "join", "ready", "vote", "score", "saved", "released", "bye", "broken", "text", "waiting", "averaged", "presence", "share", "relayed_chunk", "comparison", "budget", "data_state", "activations", "gradients", "rows", "row_gradients", "chunk", "extend", "route_state", "draw", "record_norms", "record_factors", "scorecard")
    QUORUM_ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    PONG_FIELD_NUMBER: _ClassVar[int]
    INVITE_FIELD_NUMBER: _ClassVar[int]
    BEGIN_FIELD_NUMBER: _ClassVar[int]
    TRAIN_FIELD_NUMBER: _ClassVar[int]
    DECISION_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    GENERATE_FIELD_NUMBER: _ClassVar[int]
    AVERAGE_FIELD_NUMBER: _ClassVar[int]
    OWNER_UPDATE_FIELD_NUMBER: _ClassVar[int]
    COMPARE_FIELD_NUMBER: _ClassVar[int]
    ASK_BUDGET_FIELD_NUMBER: _ClassVar[int]
    CALIBRATE_FIELD_NUMBER: _ClassVar[int]
    KEEP_BEST_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    VOTE_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    BYE_FIELD_NUMBER: _ClassVar[int]
    BROKEN_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    AVERAGED_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    RELAYED_CHUNK_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    DATA_STATE_FIELD_NUMBER: _ClassVar[int]
    ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ROW_GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    EXTEND_FIELD_NUMBER: _ClassVar[int]
    ROUTE_STATE_FIELD_NUMBER: _ClassVar[int]
    DRAW_FIELD_NUMBER: _ClassVar[int]
    RECORD_NORMS_FIELD_NUMBER: _ClassVar[int]
    RECORD_FACTORS_FIELD_NUMBER: _ClassVar[int]
    SCORECARD_FIELD_NUMBER: _ClassVar[int]
    quorum_id: int
    step: int
    micro_batch: int
    hello: Hello
    abort: Abort
    ping: Empty
    pong: Empty
    invite: Invite
    begin: Begin
    train: Train
    decision: Decision
    evaluate: Evaluate
    save: Empty
    release: Release
    finish: Finish
    generate: Generate
    average: float
    owner_update: OwnerUpdate
    compare: Empty
    ask_budget: Train
    calibrate: Empty
    keep_best: Empty
    join: Join
    ready: Ready
    vote: Vote
    score: Score
    saved: Saved
    released: Released
    bye: Empty
    broken: Broken
    text: Text
    waiting: Waiting
    averaged: int
    presence: bool
    share: bytes
    relayed_chunk: Chunk
    comparison: Comparison
    budget: Budget
    data_state: DataState
    activations: Tensors
    gradients: Tensors
    rows: Tensors
    row_gradients: Tensors
    chunk: bytes
    extend: Extend
    route_state: RouteState
    draw: Draw
    record_norms: Tensors
    record_factors: Tensors
    scorecard: Tensors
    def __init__(self, quorum_id: _Optional[int] = ..., step: _Optional[int] = ..., micro_batch: _Optional[int] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., abort: _Optional[_Union[Abort, _Mapping]] = ..., ping: _Optional[_Union[Empty, _Mapping]] = ..., pong: _Optional[_Union[Empty, _Mapping]] = ..., invite: _Optional[_Union[Invite, _Mapping]] = ..., begin: _Optional[_Union[Begin, _Mapping]] = ..., train: _Optional[_Union[Train, _Mapping]] = ..., decision: _Optional[_Union[Decision, _Mapping]] = ..., evaluate: _Optional[_Union[Evaluate, _Mapping]] = ..., save: _Optional[_Union[Empty, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ..., generate: _Optional[_Union[Generate, _Mapping]] = ..., average: _Optional[float] = ..., owner_update: _Optional[_Union[OwnerUpdate, _Mapping]] = ..., compare: _Optional[_Union[Empty, _Mapping]] = ..., ask_budget: _Optional[_Union[Train, _Mapping]] = ..., calibrate: _Optional[_Union[Empty, _Mapping]] = ..., keep_best: _Optional[_Union[Empty, _Mapping]] = ..., join: _Optional[_Union[Join, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., vote: _Optional[_Union[Vote, _Mapping]] = ..., score: _Optional[_Union[Score, _Mapping]] = ..., saved: _Optional[_Union[Saved, _Mapping]] = ..., released: _Optional[_Union[Released, _Mapping]] = ..., bye: _Optional[_Union[Empty, _Mapping]] = ..., broken: _Optional[_Union[Broken, _Mapping]] = ..., text: _Optional[_Union[Text, _Mapping]] = ..., waiting: _Optional[_Union[Waiting, _Mapping]] = ..., averaged: _Optional[int] = ..., presence: _Optional[bool] = ..., share: _Optional[bytes] = ..., relayed_chunk: _Optional[_Union[Chunk, _Mapping]] = ..., comparison: _Optional[_Union[Comparison, _Mapping]] = ..., budget: _Optional[_Union[Budget, _Mapping]] = ..., data_state: _Optional[_Union[DataState, _Mapping]] = ..., activations: _Optional[_Union[Tensors, _Mapping]] = ..., gradients: _Optional[_Union[Tensors, _Mapping]] = ..., rows: _Optional[_Union[Tensors, _Mapping]] = ..., row_gradients: _Optional[_Union[Tensors, _Mapping]] = ..., chunk: _Optional[bytes] = ..., extend: _Optional[_Union[Extend, _Mapping]] = ..., route_state: _Optional[_Union[RouteState, _Mapping]] = ..., draw: _Optional[_Union[Draw, _Mapping]] = ..., record_norms: _Optional[_Union[Tensors, _Mapping]] = ..., record_factors: _Optional[_Union[Tensors, _Mapping]] = ..., scorecard: _Optional[_Union[Tensors, _Mapping]] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "role", "name", "instance", "topology")
    class TopologyEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    role: str
    name: str
    instance: int
    topology: _containers.ScalarMap[str, str]
    def __init__(self, protocol: _Optional[int] = ..., role: _Optional[str] = ..., name: _Optional[str] = ..., instance: _Optional[int] = ..., topology: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Abort(_message.Message):
    __slots__ = ("status", "reason")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    status: int
    reason: str
    def __init__(self, status: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class Invite(_message.Message):
    __slots__ = ("absent", "shape")
    class ShapeEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    absent: _containers.RepeatedScalarFieldContainer[str]
    shape: _containers.ScalarMap[str, str]
    def __init__(self, absent: _Optional[_Iterable[str]] = ..., shape: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Held(_message.Message):
    __slots__ = ("run_id", "step", "digest")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    step: int
    digest: str
    def __init__(self, run_id: _Optional[str] = ..., step: _Optional[int] = ..., digest: _Optional[str] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("fingerprint", "checkpoints", "lineage", "scores_requests")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    SCORES_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    fingerprint: _containers.ScalarMap[str, str]
    checkpoints: _containers.RepeatedCompositeFieldContainer[Held]
    lineage: Lineage
    scores_requests: bool
    def __init__(self, fingerprint: _Optional[_Mapping[str, str]] = ..., checkpoints: _Optional[_Iterable[_Union[Held, _Mapping]]] = ..., lineage: _Optional[_Union[Lineage, _Mapping]] = ..., scores_requests: _Optional[bool] = ...) -> None: ...

class Lineage(_message.Message):
    __slots__ = ("branch", "committed", "restored", "fetched", "copied")
    BRANCH_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    RESTORED_FIELD_NUMBER: _ClassVar[int]
    FETCHED_FIELD_NUMBER: _ClassVar[int]
    COPIED_FIELD_NUMBER: _ClassVar[int]
    branch: str
    committed: int
    restored: bool
    fetched: bool
    copied: bool
    def __init__(self, branch: _Optional[str] = ..., committed: _Optional[int] = ..., restored: _Optional[bool] = ..., fetched: _Optional[bool] = ..., copied: _Optional[bool] = ...) -> None: ...

class Begin(_message.Message):
    __slots__ = ("run_id", "restore", "behind", "own_step", "updates", "evaluated", "share", "last_step")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    BEHIND_FIELD_NUMBER: _ClassVar[int]
    OWN_STEP_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    EVALUATED_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    restore: bool
    behind: _containers.RepeatedScalarFieldContainer[str]
    own_step: int
    updates: int
    evaluated: bool
    share: float
    last_step: int
    def __init__(self, run_id: _Optional[str] = ..., restore: _Optional[bool] = ..., behind: _Optional[_Iterable[str]] = ..., own_step: _Optional[int] = ..., updates: _Optional[int] = ..., evaluated: _Optional[bool] = ..., share: _Optional[float] = ..., last_step: _Optional[int] = ...) -> None: ...

class DataState(_message.Message):
    __slots__ = ("values", "private_seed")
    class ValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VALUES_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_SEED_FIELD_NUMBER: _ClassVar[int]
    values: _containers.ScalarMap[str, str]
    private_seed: bool
    def __init__(self, values: _Optional[_Mapping[str, str]] = ..., private_seed: _Optional[bool] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("peer", "data")
    PEER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    peer: str
    data: bytes
    def __init__(self, peer: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class IdLists(_message.Message):
    __slots__ = ("lists",)
    class ListsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: IdList
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[IdList, _Mapping]] = ...) -> None: ...
    LISTS_FIELD_NUMBER: _ClassVar[int]
    lists: _containers.MessageMap[str, IdList]
    def __init__(self, lists: _Optional[_Mapping[str, IdList]] = ...) -> None: ...

class IdList(_message.Message):
    __slots__ = ("count", "token", "form")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    count: int
    token: str
    form: IdForm
    def __init__(self, count: _Optional[int] = ..., token: _Optional[str] = ..., form: _Optional[_Union[IdForm, _Mapping]] = ...) -> None: ...

class IdForm(_message.Message):
    __slots__ = ("columns", "shape", "traits")
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TRAITS_FIELD_NUMBER: _ClassVar[int]
    columns: int
    shape: str
    traits: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, columns: _Optional[int] = ..., shape: _Optional[str] = ..., traits: _Optional[_Iterable[str]] = ...) -> None: ...

class Comparison(_message.Message):
    __slots__ = ("alone", "review")
    ALONE_FIELD_NUMBER: _ClassVar[int]
    REVIEW_FIELD_NUMBER: _ClassVar[int]
    alone: Score
    review: str
    def __init__(self, alone: _Optional[_Union[Score, _Mapping]] = ..., review: _Optional[str] = ...) -> None: ...

class Ciphertexts(_message.Message):
    __slots__ = ("length", "tile_width", "parts")
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    TILE_WIDTH_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    length: int
    tile_width: int
    parts: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, length: _Optional[int] = ..., tile_width: _Optional[int] = ..., parts: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("parameters", "train_rows", "eval_rows", "trained", "averages", "has_new_eval_rows", "validation_rows", "blocks", "lacks_own_model")
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    TRAIN_ROWS_FIELD_NUMBER: _ClassVar[int]
    EVAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    TRAINED_FIELD_NUMBER: _ClassVar[int]
    AVERAGES_FIELD_NUMBER: _ClassVar[int]
    HAS_NEW_EVAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_ROWS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LACKS_OWN_MODEL_FIELD_NUMBER: _ClassVar[int]
    parameters: int
    train_rows: int
    eval_rows: int
    trained: int
    averages: bool
    has_new_eval_rows: bool
    validation_rows: int
    blocks: _containers.RepeatedScalarFieldContainer[str]
    lacks_own_model: bool
    def __init__(self, parameters: _Optional[int] = ..., train_rows: _Optional[int] = ..., eval_rows: _Optional[int] = ..., trained: _Optional[int] = ..., averages: _Optional[bool] = ..., has_new_eval_rows: _Optional[bool] = ..., validation_rows: _Optional[int] = ..., blocks: _Optional[_Iterable[str]] = ..., lacks_own_model: _Optional[bool] = ...) -> None: ...

class Train(_message.Message):
    __slots__ = ("trace", "total_steps", "batch")
    TRACE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_STEPS_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    trace: bool
    total_steps: int
    batch: int
    def __init__(self, trace: _Optional[bool] = ..., total_steps: _Optional[int] = ..., batch: _Optional[int] = ...) -> None: ...

class Budget(_message.Message):
    __slots__ = ("is_spent", "epsilon", "delta")
    IS_SPENT_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    is_spent: bool
    epsilon: float
    delta: float
    def __init__(self, is_spent: _Optional[bool] = ..., epsilon: _Optional[float] = ..., delta: _Optional[float] = ...) -> None: ...

class RouteState(_message.Message):
    __slots__ = ("digest", "takes_many_rows")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    TAKES_MANY_ROWS_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    takes_many_rows: bool
    def __init__(self, digest: _Optional[bytes] = ..., takes_many_rows: _Optional[bool] = ...) -> None: ...

class Draw(_message.Message):
    __slots__ = ("is_refused", "records", "rows_at_once", "divisor", "deviation", "noise_key", "seed", "sample_key", "rate", "expected_records", "bound")
    IS_REFUSED_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    ROWS_AT_ONCE_FIELD_NUMBER: _ClassVar[int]
    DIVISOR_FIELD_NUMBER: _ClassVar[int]
    DEVIATION_FIELD_NUMBER: _ClassVar[int]
    NOISE_KEY_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_KEY_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_RECORDS_FIELD_NUMBER: _ClassVar[int]
    BOUND_FIELD_NUMBER: _ClassVar[int]
    is_refused: bool
    records: int
    rows_at_once: int
    divisor: float
    deviation: float
    noise_key: bytes
    seed: int
    sample_key: bytes
    rate: float
    expected_records: float
    bound: float
    def __init__(self, is_refused: _Optional[bool] = ..., records: _Optional[int] = ..., rows_at_once: _Optional[int] = ..., divisor: _Optional[float] = ..., deviation: _Optional[float] = ..., noise_key: _Optional[bytes] = ..., seed: _Optional[int] = ..., sample_key: _Optional[bytes] = ..., rate: _Optional[float] = ..., expected_records: _Optional[float] = ..., bound: _Optional[float] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("kind", "name", "lane", "start", "seconds")
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    name: str
    lane: str
    start: float
    seconds: float
    def __init__(self, kind: _Optional[str] = ..., name: _Optional[str] = ..., lane: _Optional[str] = ..., start: _Optional[float] = ..., seconds: _Optional[float] = ...) -> None: ...

class Vote(_message.Message):
    __slots__ = ("squared_norms", "overflowed", "loss_scale", "received_bytes", "score", "seconds", "spans", "scale_is_fixed", "loss_weight")
    class SquaredNormsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class ReceivedBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class SecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SQUARED_NORMS_FIELD_NUMBER: _ClassVar[int]
    OVERFLOWED_FIELD_NUMBER: _ClassVar[int]
    LOSS_SCALE_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    SCALE_IS_FIXED_FIELD_NUMBER: _ClassVar[int]
    LOSS_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    squared_norms: _containers.ScalarMap[str, float]
    overflowed: bool
    loss_scale: float
    received_bytes: _containers.ScalarMap[str, int]
    score: Score
    seconds: _containers.ScalarMap[str, float]
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    scale_is_fixed: bool
    loss_weight: float
    def __init__(self, squared_norms: _Optional[_Mapping[str, float]] = ..., overflowed: _Optional[bool] = ..., loss_scale: _Optional[float] = ..., received_bytes: _Optional[_Mapping[str, int]] = ..., score: _Optional[_Union[Score, _Mapping]] = ..., seconds: _Optional[_Mapping[str, float]] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., scale_is_fixed: _Optional[bool] = ..., loss_weight: _Optional[float] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("apply", "update", "lr", "clip_factors", "rescale")
    class ClipFactorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    APPLY_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    CLIP_FACTORS_FIELD_NUMBER: _ClassVar[int]
    RESCALE_FIELD_NUMBER: _ClassVar[int]
    apply: bool
    update: int
    lr: float
    clip_factors: _containers.ScalarMap[str, float]
    rescale: float
    def __init__(self, apply: _Optional[bool] = ..., update: _Optional[int] = ..., lr: _Optional[float] = ..., clip_factors: _Optional[_Mapping[str, float]] = ..., rescale: _Optional[float] = ...) -> None: ...

class Evaluate(_message.Message):
    __slots__ = ("first", "counts", "validation", "variants", "lookup")
    class CountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    FIRST_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_FIELD_NUMBER: _ClassVar[int]
    VARIANTS_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    first: int
    counts: _containers.ScalarMap[int, int]
    validation: bool
    variants: Variants
    lookup: Lookup
    def __init__(self, first: _Optional[int] = ..., counts: _Optional[_Mapping[int, int]] = ..., validation: _Optional[bool] = ..., variants: _Optional[_Union[Variants, _Mapping]] = ..., lookup: _Optional[_Union[Lookup, _Mapping]] = ...) -> None: ...

class Variants(_message.Message):
    __slots__ = ("count", "first", "names")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    count: int
    first: int
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, count: _Optional[int] = ..., first: _Optional[int] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class Lookup(_message.Message):
    __slots__ = ("key", "ids", "tags", "room")
    KEY_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    key: str
    ids: bytes
    tags: bytes
    room: int
    def __init__(self, key: _Optional[str] = ..., ids: _Optional[bytes] = ..., tags: _Optional[bytes] = ..., room: _Optional[int] = ...) -> None: ...

class Found(_message.Message):
    __slots__ = ("unknown", "looked_up", "offer")
    UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    LOOKED_UP_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    unknown: _containers.RepeatedScalarFieldContainer[int]
    looked_up: int
    offer: bytes
    def __init__(self, unknown: _Optional[_Iterable[int]] = ..., looked_up: _Optional[int] = ..., offer: _Optional[bytes] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("loss_sum", "tokens", "stop", "metrics", "wants_checkpoint", "found")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    LOSS_SUM_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    WANTS_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    loss_sum: float
    tokens: int
    stop: bool
    metrics: _containers.ScalarMap[str, float]
    wants_checkpoint: bool
    found: Found
    def __init__(self, loss_sum: _Optional[float] = ..., tokens: _Optional[int] = ..., stop: _Optional[bool] = ..., metrics: _Optional[_Mapping[str, float]] = ..., wants_checkpoint: _Optional[bool] = ..., found: _Optional[_Union[Found, _Mapping]] = ...) -> None: ...

class Saved(_message.Message):
    __slots__ = ("digest",)
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    digest: str
    def __init__(self, digest: _Optional[str] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("keep", "branch", "last")
    KEEP_FIELD_NUMBER: _ClassVar[int]
    BRANCH_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    keep: _containers.RepeatedScalarFieldContainer[int]
    branch: str
    last: bool
    def __init__(self, keep: _Optional[_Iterable[int]] = ..., branch: _Optional[str] = ..., last: _Optional[bool] = ...) -> None: ...

class Released(_message.Message):
    __slots__ = ("mirrors", "pending")
    MIRRORS_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    mirrors: bool
    pending: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, mirrors: _Optional[bool] = ..., pending: _Optional[_Iterable[int]] = ...) -> None: ...

class OwnerUpdate(_message.Message):
    __slots__ = ("line", "manifest")
    LINE_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    line: str
    manifest: str
    def __init__(self, line: _Optional[str] = ..., manifest: _Optional[str] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("early",)
    EARLY_FIELD_NUMBER: _ClassVar[int]
    early: bool
    def __init__(self, early: _Optional[bool] = ...) -> None: ...

class Broken(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class Waiting(_message.Message):
    __slots__ = ("peers", "seconds")
    PEERS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    peers: _containers.RepeatedScalarFieldContainer[str]
    seconds: float
    def __init__(self, peers: _Optional[_Iterable[str]] = ..., seconds: _Optional[float] = ...) -> None: ...

class Generate(_message.Message):
    __slots__ = ("prompt", "chat", "max_tokens", "temperature", "top_k", "top_p", "seed", "more_follow", "text_id", "cancel", "messages", "stop", "max_context", "prompt_ids", "keywords", "must_call", "tool_name", "single_call", "json_schema", "frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "logprobs", "echo")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MORE_FOLLOW_FIELD_NUMBER: _ClassVar[int]
    TEXT_ID_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    MAX_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_IDS_FIELD_NUMBER: _ClassVar[int]
    KEYWORDS_FIELD_NUMBER: _ClassVar[int]
    MUST_CALL_FIELD_NUMBER: _ClassVar[int]
    TOOL_NAME_FIELD_NUMBER: _ClassVar[int]
    SINGLE_CALL_FIELD_NUMBER: _ClassVar[int]
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ECHO_FIELD_NUMBER: _ClassVar[int]
    prompt: str
    chat: bool
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    more_follow: bool
    text_id: int
    cancel: bool
    messages: _containers.RepeatedCompositeFieldContainer[Message]
    stop: _containers.RepeatedScalarFieldContainer[str]
    max_context: int
    prompt_ids: _containers.RepeatedScalarFieldContainer[int]
    keywords: str
    must_call: bool
    tool_name: str
    single_call: bool
    json_schema: str
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    logprobs: int
    echo: bool
    def __init__(self, prompt: _Optional[str] = ..., chat: _Optional[bool] = ..., max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., seed: _Optional[int] = ..., more_follow: _Optional[bool] = ..., text_id: _Optional[int] = ..., cancel: _Optional[bool] = ..., messages: _Optional[_Iterable[_Union[Message, _Mapping]]] = ..., stop: _Optional[_Iterable[str]] = ..., max_context: _Optional[int] = ..., prompt_ids: _Optional[_Iterable[int]] = ..., keywords: _Optional[str] = ..., must_call: _Optional[bool] = ..., tool_name: _Optional[str] = ..., single_call: _Optional[bool] = ..., json_schema: _Optional[str] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., logprobs: _Optional[int] = ..., echo: _Optional[bool] = ...) -> None: ...

class Message(_message.Message):
    __slots__ = ("role", "content", "others")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    role: str
    content: str
    others: str
    def __init__(self, role: _Optional[str] = ..., content: _Optional[str] = ..., others: _Optional[str] = ...) -> None: ...

class Text(_message.Message):
    __slots__ = ("text", "last", "refusal", "text_id", "finish", "prompt_tokens", "completion_tokens", "calls", "tokens")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    TEXT_ID_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    text: str
    last: bool
    refusal: str
    text_id: int
    finish: str
    prompt_tokens: int
    completion_tokens: int
    calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    tokens: _containers.RepeatedCompositeFieldContainer[Token]
    def __init__(self, text: _Optional[str] = ..., last: _Optional[bool] = ..., refusal: _Optional[str] = ..., text_id: _Optional[int] = ..., finish: _Optional[str] = ..., prompt_tokens: _Optional[int] = ..., completion_tokens: _Optional[int] = ..., calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ..., tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ...) -> None: ...

class ToolCall(_message.Message):
    __slots__ = ("name", "arguments")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    arguments: str
    def __init__(self, name: _Optional[str] = ..., arguments: _Optional[str] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("spelling", "logprob", "likeliest", "hidden")
    SPELLING_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    LIKELIEST_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    spelling: bytes
    logprob: float
    likeliest: _containers.RepeatedCompositeFieldContainer[Token]
    hidden: bool
    def __init__(self, spelling: _Optional[bytes] = ..., logprob: _Optional[float] = ..., likeliest: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., hidden: _Optional[bool] = ...) -> None: ...

class Extend(_message.Message):
    __slots__ = ("runs",)
    RUNS_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedCompositeFieldContainer[Run]
    def __init__(self, runs: _Optional[_Iterable[_Union[Run, _Mapping]]] = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ("text_id", "past", "count", "prefix")
    TEXT_ID_FIELD_NUMBER: _ClassVar[int]
    PAST_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    text_id: int
    past: int
    count: int
    prefix: int
    def __init__(self, text_id: _Optional[int] = ..., past: _Optional[int] = ..., count: _Optional[int] = ..., prefix: _Optional[int] = ...) -> None: ...

class Tensors(_message.Message):
    __slots__ = ("tensors", "scale", "wants_gradients")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    WANTS_GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[TensorHeader]
    scale: float
    wants_gradients: bool
    def __init__(self, tensors: _Optional[_Iterable[_Union[TensorHeader, _Mapping]]] = ..., scale: _Optional[float] = ..., wants_gradients: _Optional[bool] = ...) -> None: ...

class TensorHeader(_message.Message):
    __slots__ = ("name", "dtype", "shape", "coded", "code_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    CODED_FIELD_NUMBER: _ClassVar[int]
    CODE_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    coded: bool
    code_bytes: int
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., coded: _Optional[bool] = ..., code_bytes: _Optional[int] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("role", "run_id", "linked", "activity", "step", "total_steps", "checkpoint", "expected")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    LINKED_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TOTAL_STEPS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    role: str
    run_id: str
    linked: _containers.RepeatedScalarFieldContainer[str]
    activity: str
    step: int
    total_steps: int
    checkpoint: int
    expected: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, role: _Optional[str] = ..., run_id: _Optional[str] = ..., linked: _Optional[_Iterable[str]] = ..., activity: _Optional[str] = ..., step: _Optional[int] = ..., total_steps: _Optional[int] = ..., checkpoint: _Optional[int] = ..., expected: _Optional[_Iterable[str]] = ...) -> None: ...
