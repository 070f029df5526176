"""The typed schema of a run's settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_CLIENTS = 10_000
MAX_ROUNDS = 100_000
ONE_LABEL = ("multi-class", "binary")  # the tasks in which an example has one class
OPTIMIZERS = ("sgd", "adam", "adamw")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _as_texts(value: Any) -> Any:
    """A column can be named 2024, and a gap written -999."""
    return [str(item) if type(item) in (int, float) else item for item in _as_list(value)]


def _as_spans(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and not isinstance(value[0], list) else value


def _in_order(span: list[int]) -> list[int]:
    if len(span) != 2 or span[0] > span[1]:
        raise ValueError("give a first and a last round")
    return span


Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
ClassRef = int | str  # an index or a name
ClassRefs = Annotated[list[ClassRef], BeforeValidator(_as_list)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Texts = Annotated[list[str], BeforeValidator(_as_texts)]
Spans = Annotated[list[Annotated[list[Count], AfterValidator(_in_order)]], BeforeValidator(_as_spans)]
TaskKind = Literal["multi-class", "binary", "multi-label", "regression"]


class Section(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        allow_inf_nan=False,
        extra="forbid",
        frozen=True,
        strict=True,
    )

    def as_dict(self) -> dict[str, Any]:
        """The settings as they are spelled in TOML."""
        return self.model_dump(by_alias=True, exclude_none=True)


class OpenSection(Section):
    """Further keys are the options of what the section names, which checks them."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return {key.replace("-", "_"): value for key, value in (self.model_extra or {}).items()}


class Data(Section):
    name: str = "files"  # a public data set, "files" for the user's own, or an import path
    path: str | None = None
    test_path: str | None = None
    task: TaskKind = "multi-class"
    inputs: Literal["standardised", "unscaled", "integers"] = "standardised"
    targets: Literal["standardised", "unscaled"] = "standardised"  # of a regression
    label: str | Annotated[list[str], Field(min_length=1)] | None = None  # a CSV's label columns
    ignore: Texts = []  # a CSV's columns that are not features
    numbers: Texts = []  # a CSV's columns of each kind, where it is not to be detected
    categories: Texts = []
    dates: Texts = []
    detect: bool = True  # false: a CSV's other columns are plain numbers, or else categories as spelled
    gaps: Texts = []  # further ways in which a CSV says that a value is missing
    date_order: Literal["dmy", "mdy", "ymd"] | None = None  # where a CSV's dates leave that open
    separator: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None  # a CSV's, where it is not found
    decimal: Literal[".", ","] | None = None  # a CSV's decimal mark, where its numbers leave that open
    partition: Literal["iid", "dirichlet", "missing-class"] = "iid"
    concentration: Positive = 0.5
    missing_classes: ClassRefs = []
    missing_share: Share = 0.3
    size_spread: NonNegative = 0.0  # σ of the logarithm of IID clients' sizes
    examples_per_client: Count | None = None  # set, clients draw independently and so overlap


class Model(Section):
    name: str = "default"  # the data's own model, or an import path
    loss: str | None = None  # an import path; by default the task's own
    metrics: str | None = None  # an import path, for further scores
    send_frozen: bool = False  # whether parameters that need no gradient travel too


class Training(Section):
    """What clients are told."""

    epochs: Count = 1
    batch_size: Count = 10
    optimizer: str = "sgd"  # one of OPTIMIZERS, or an import path
    optimizer_options: dict[str, Any] = {}  # further keyword arguments of its class
    learning_rate: Positive = 0.01
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.5  # SGD's
    weight_decay: NonNegative = 0.0
    proximal_mu: NonNegative = 0.0  # FedProx's μ
    precision: Literal["float32", "bfloat16"] = "float32"  # of the forward pass, by autocast
    schedule: Literal["step", "cosine"] = "step"
    schedule_rounds: Count | None = None  # the cosine's length; by default the run's
    decay: Positive = 1.0  # the learning rate's factor, applied every `decay_every` rounds
    decay_every: Count = 50
    gradient_clip: Positive | None = None  # the largest norm of a step's gradient, before any noise
    gradient_noise: NonNegative = 0.0  # standard deviation, at every step
    update_noise: NonNegative = 0.0  # standard deviation, once on the trained parameters


class Federation(Section):
    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] = 10
    per_round: Count = 10
    rounds: Annotated[int, Field(ge=1, le=MAX_ROUNDS)] = 30
    deadline: Positive = 600.0  # seconds that a round waits for replies
    evaluate_from: Count = 1  # earlier rounds skip the test set; the last round never does
    exclude: Names = []  # clients that are never sampled
    pardon: Names = []  # clients whose bans are lifted when the run starts
    always_online: Share = 0.0  # simulation: the share of clients that are honest and over-available
    always_online_availability: Share = 0.6  # their chance at each seat


class SiteGroup(Section):
    """Clients that differ from the rest: those named, or a random share, or else all."""

    clients: Names | None = None
    share: Share | None = None
    transform: str | None = None  # an import path
    label_noise: Share = 0.0
    size: Annotated[float, Field(gt=0, le=1)] = 1.0  # the share of its examples that a client keeps
    learning_rate: Positive | None = None
    epochs: Count | None = None
    batch_size: Count | None = None
    joins: Count = 1  # simulation: the first round in which they can be sampled
    outages: Spans = []  # simulation: the first and last round of each absence


class AttackSettings(OpenSection):
    name: str = "label-flip"  # a built-in attack or an import path
    source: ClassRefs = [0]
    target: ClassRefs = [1]
    malicious: Share = 0.0
    availability: Share | Literal["uniform"] = "uniform"
    start: Count = 1
    skip: Share = 0.0
    portion: Share = 1.0
    scale: Positive = 1.0  # factor on a poisoned update
    freeze_output: bool = False
    absent: bool = False  # the attackers leave at `start` instead: the reference for what a defence can reach


class Strategy(OpenSection):
    name: str = "coupling-filter"


class Engine(Section):
    """Where the work runs and what it may store. A resumed run may change these."""

    workers: Count | None = None  # Ray actors; by default one a core
    ray_address: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    history_megabytes: NonNegative = 256.0  # disk for the checkpoints of earlier rounds


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    data: Data = Data()
    model: Model = Model()
    training: Training = Training()
    federation: Federation = Federation()
    sites: dict[str, SiteGroup] = {}
    attack: AttackSettings = AttackSettings()
    strategy: Strategy = Strategy()
    engine: Engine = Engine()

    @model_validator(mode="after")
    def _fix_schedule(self) -> Self:
        """The length is recorded, so that adding rounds later cannot change the rates of earlier ones."""
        if self.training.schedule == "cosine" and not self.training.schedule_rounds:
            fixed = self.training.model_copy(update={"schedule_rounds": self.federation.rounds})
            object.__setattr__(self, "training", fixed)
        return self
