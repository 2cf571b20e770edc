"""Every setting of a peer and its run, with its default and its help."""

import re
from dataclasses import dataclass
from typing import Literal, Self

from potluck.peer.config import multiaddrs
from potluck.peer.config.fields import Scope, Setting, Settings, setting
from potluck.peer.errors import UsageError

RUN, INHERITED = Scope.RUN, Scope.INHERITED
NEVER = 10**20
MAX_COUNT = 10**12
USUAL_BATCH = 16384

NAME = r"\w[\w .@-]{0,47}"

Decay = Literal["linear", "cosine", "constant", "cosine_with_min_lr", "warmup_stable_decay"]
DecayShape = Literal["cosine", "linear", "1-sqrt"]
Precision = Literal["auto", "bf16", "fp16", "float32"]
Steps = int | float  # below 1, a ratio of the run's length


def check_name(name: str) -> None:
    if not re.fullmatch(NAME, name):
        raise ValueError(f"{name!r} must be up to 48 letters, digits, spaces and the signs . @ - _")


def check_weight(text: str) -> None:
    if not (re.fullmatch(r"\d*\.?\d+", text) and 1e-6 <= float(text) <= 1e12):
        raise ValueError(f"expected a number above 0, such as 3 or 0.25, got {text!r}")


def column_pair(text: str) -> tuple[str, list[str]]:
    """A task's column, and the data's columns that make it up."""
    name, _, theirs = (part.strip() for part in text.partition("="))
    if not (name and all(sources := [source.strip() for source in theirs.split("+")])):
        raise ValueError(f"expected TASKS_COLUMN=YOUR_COLUMN, such as text=review, got {text!r}")
    return name, sources


@dataclass(kw_only=True)
class HFTrainerArguments(Settings):
    """Model, data and optimizer"""

    model_name_or_path: str | None = setting(
        None, "Pretrained weights to start from: a Hub id or a folder. Supplies the model config and the tokenizer too"
    )
    task: str = setting(
        "causal-lm", "causal-lm, masked-lm, instruction, seq2seq, classification, a recipe's, or your own", RUN
    )
    task_file: str | None = setting(None, "A Python file that defines your own task. Only this flag makes it run")
    mlm_probability: float = setting(0.15, "masked-lm: share of the tokens to predict", RUN, above=0, below=1)
    labels: list[str] = setting([], "classification: the labels; unset means those in the founder's data", RUN)
    ignore_labels: list[str] = setting([], "classification: leave out rows with these labels, such as -1", RUN)
    problem_type: Literal["single_label_classification", "regression"] = setting(
        "single_label_classification", "classification: with regression, the label is a number to predict", RUN
    )
    lora_r: int = setting(0, "Train only LoRA adapters of this rank; 0 trains the whole model", RUN, least=0, most=4096)
    lora_alpha: float | None = setting(None, "LoRA: scales adapters by this over lora_r; unset means 2x", RUN, above=0)
    lora_dropout: float = setting(0.0, "LoRA: dropout before each adapter", RUN, least=0, below=1)
    lora_target_modules: list[str] = setting([], "LoRA: the layers to adapt, by name; unset means all linear ones", RUN)

    dataset: list[str] = setting([], "Files, folders or globs; a Hub data set as OWNER/NAME; or builtin:python-stdlib")
    dataset_weights: list[str] = setting(
        [], "A number for each dataset: its share of the samples; unset means by size", check=check_weight
    )
    eval_dataset: list[str] = setting(
        [], "Data to measure the whole run on, in place of a held-out share. It is sent to every member"
    )
    eval_dataset_split: str = setting("validation", "Which split to read if that is a Hub data set")
    dataset_config_name: str | None = setting(None, "Which of a Hub data set's configurations to read")
    dataset_split: str = setting("train", "Which of its splits to read")
    columns: list[str] = setting(
        [], "Your names for the task's columns, as in text=review or prompt=task+input", check=column_pair
    )
    encoding: str = setting("utf-8", "Encoding of the files")
    quoting: bool = setting(True, 'With false, a " in a CSV or TSV file is a letter like any other')
    share_data: bool = setting(False, "Send the founder's data to every member, instead of each bringing its own", RUN)
    eval_fraction: float = setting(0.05, "Share of the data that is held out; 1 suits a test set", RUN, above=0, most=1)
    seq_length: int = setting(512, "Most tokens in one sample", RUN, least=2, most=2**24)
    pad_to_multiple_of: int = setting(8, "Pad a batch of short samples to a multiple of this length", least=1)
    dataloader_num_workers: int = setting(1, "Threads that tokenize ahead; 0 tokenizes in the loop", least=0, most=64)
    seed: int = setting(42, "Seeds the initial weights and the order of the samples", RUN, least=0, below=2**32)

    device: str = setting("auto", "Where to compute: cpu, cuda, cuda:1, mps; auto takes the fastest present")
    num_tpus: int = setting(0, "Compute on this many XLA devices, through torch_xla", least=0)
    precision: Precision = setting(
        "auto", "What to compute in; auto is bf16 where it is native, fp16 on older GPUs, and float32 on a CPU"
    )
    fp16: bool | None = setting(None, "The same as precision fp16, which scales the loss; false means float32")
    bf16: bool | None = setting(None, "The same as precision bf16, also for LoRA's frozen weights; false means float32")
    torch_compile: bool = setting(False, "Compile the model's layers and the loss: slower to start, faster after")
    use_kernels: bool = setting(False, "Let transformers fetch faster layers from the Hub, and run their code here")
    gradient_checkpointing: bool = setting(False, "Save memory by computing activations twice", INHERITED)
    gpu_memory_threshold: float = setting(
        0.85, "Keep all programs' use of the GPU's memory under this share, with smaller passes", above=0, most=1
    )
    gpu_check_interval: int = setting(50, "Batches between looks at what other programs use of it", least=1)
    per_device_train_batch_size: int | Literal["auto"] = setting(
        1, "Samples in one forward pass; auto finds what fits", INHERITED, least=1, most=2**20
    )
    per_device_eval_batch_size: int = setting(1, "Samples in one evaluation pass", INHERITED, least=1, most=2**20)
    gradient_accumulation_steps: int | Literal["auto"] = setting(
        "auto",
        "Forward passes in one batch; auto is 1, or more for Muon with sync: local",
        INHERITED,
        least=1,
        most=2**20,
    )
    max_eval_samples: int = setting(
        512, "Evaluate on at most this many held-out samples", INHERITED, least=1, most=MAX_COUNT
    )

    optim: Literal["adamw", "lamb", "muon"] = setting(
        "adamw", "The optimizer; muon leaves embeddings, biases and norms to AdamW", RUN
    )
    learning_rate: float = setting(0.0025, "Learning rate at the end of the warm-up", RUN, above=0)
    lr_scheduler_type: Decay = setting("linear", "How the learning rate falls after the warm-up", RUN)
    min_lr_ratio: float = setting(0.0, "The share of learning_rate to which it falls", RUN, least=0, below=1)
    num_decay_steps: Steps = setting(0.2, "warmup_stable_decay: steps, or a ratio of the run, of decay", RUN, above=0)
    decay_type: DecayShape = setting("cosine", "warmup_stable_decay: the shape of that decay", RUN)
    total_steps: int | None = setting(31250, "The step at which the run ends", RUN, least=1, most=MAX_COUNT)
    total_samples: int | None = setting(None, "The run's length in samples instead", RUN, least=1, most=10**18)
    num_train_epochs: float | None = setting(None, "Or in passes over the founder's data", RUN, above=0, most=1e9)
    warmup_steps: Steps = setting(
        3125,
        "Steps, or a ratio of the run, over which the learning rate rises. Unset, it is at most 0.1",
        RUN,
        least=0,
        most=MAX_COUNT,
    )
    adam_beta1: float = setting(0.9, "AdamW and LAMB: decay of the gradient's running mean", RUN, least=0, below=1)
    adam_beta2: float = setting(0.999, "AdamW and LAMB: decay of that of its square", RUN, least=0, below=1)
    adam_epsilon: float = setting(1e-6, "Added to the denominator of AdamW and LAMB", RUN, above=0)
    weight_decay: float = setting(0.01, "Weight decay, applied to matrices only", RUN, least=0)
    max_grad_norm: float = setting(1.0, "Clip gradients to this norm; 0 turns clipping off", RUN, least=0)
    muon_momentum: float = setting(0.95, "Muon: momentum; about 0.8 suits sync: local", RUN, least=0, below=1)
    clamp_value: float = setting(10000.0, "LAMB: the largest weight norm used in the trust ratio", RUN, above=0)

    do_train: bool = setting(True, "With false, only fetch the run's current model into output_dir/model")
    logging_steps: Steps = setting(100, "Steps, or a ratio of the run, between sums of loss and speed", above=0)
    eval_steps: Steps = setting(100, "The same, between measurements of the held-out loss", above=0)
    save_steps: Steps = setting(NEVER, "The same, between writes of output_dir/model before leaving", above=0)
    max_steps: int = setting(NEVER, "Leave once the run reaches this step; the others go on", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fp16 and self.bf16:
            raise UsageError("fp16 and bf16 are both true: choose one")
        for name, flag in (("fp16", self.fp16), ("bf16", self.bf16)):
            if flag is not None and self.precision != "auto" and flag != (self.precision == name):
                raise UsageError(f"precision is {self.precision}, but {name} is {str(flag).lower()}: keep one")
        for what, clashes in (
            ("fp16: use bf16", self.asked_precision == "fp16"),
            ("device", self.device != "auto"),
            ("torch_compile: XLA compiles by itself", self.torch_compile),
            ("use_kernels", self.use_kernels),
        ):
            if self.num_tpus and clashes:
                raise UsageError(f"num_tpus cannot be combined with {what}")
        for name in ("torch_compile", "use_kernels"):
            if getattr(self, name) and not self.do_train:
                raise UsageError(f"{name} is for training, but do_train is false")

    @property
    def asked_precision(self) -> Precision:
        """What precision, bf16 and fp16 say together."""
        if self.bf16 or self.fp16:
            return "bf16" if self.bf16 else "fp16"
        return "float32" if self.precision == "auto" and False in (self.bf16, self.fp16) else self.precision

    def changed(self, **values: object) -> Self:
        return self.pick(self.stated() | values)

    def chosen(self) -> set[str]:
        """The settings that the user or the task has given a value."""
        stated = {name for name, value in self.stated().items() if value is not None}
        return stated | {field.name for field in self.own()}

    @property
    def freezes_base(self) -> bool:
        """Whether no pretrained weight is trained, so that each trainer reads them itself."""
        return bool(self.lora_r)

    @classmethod
    def own(cls) -> list[Setting]:
        """Those that a task's subclass adds, or declares anew."""
        return [field for field in cls.declared() if field not in HFTrainerArguments.declared()]


@dataclass(kw_only=True)
class CollaborativeArguments(Settings):
    """Rounds"""

    target_batch_size: int | Literal["auto"] = setting(
        USUAL_BATCH, "Samples in a step; with auto, sync: local chooses them for each", RUN, least=1, most=MAX_COUNT
    )
    sync: Literal["gradients", "local"] = setting(
        "gradients",
        "gradients: one large-batch optimizer step. local: merge the changes of each peer's own steps. A command that "
        "states no sync, target_batch_size, codec or count of steps takes local, with auto",
        RUN,
    )
    compression: Literal["none", "fp16", "int8", "sparse"] | None = setting(
        None, "How contributions are encoded; unset means fp16 for gradients and sparse for local", RUN
    )
    overlap: bool | None = setting(None, "Keep computing during the exchange; unset means only for local", RUN)
    sparse_top_k: int | Literal["auto"] = setting(
        128, "sparse: values sent of each 4096; with auto, what the links carry in a step", RUN, least=1, most=4096
    )
    outer_learning_rate: float = setting(1.0, "local: factor on the merged weight change", RUN, above=0)
    outer_momentum: float = setting(0.0, "local: Nesterov momentum over merged changes", RUN, least=0, below=1)
    min_trainers: int = setting(1, "Stop the run while fewer trainers are at work", RUN, least=1, most=1024)
    detect_divergence: bool = setting(True, "Wait for a rollback if the loss or the size of the weights explodes", RUN)
    target_group_size: int = setting(256, "Most peers in a round; others wait for a place", RUN, least=1, most=1024)
    bandwidth: float | None = setting(
        None,
        "This peer's uplink in Mbit/s, which sets its share of the all-reduce; unset means measured",
        least=0,
        most=1e7,
    )
    averaging_expiration: float = setting(15.0, "Most seconds that a round waits for a silent peer", INHERITED, above=0)
    averaging_timeout: float = setting(120.0, "Seconds without progress that fail a transfer", INHERITED, above=0)
    min_refresh_period: float = setting(0.5, "Fewest seconds between looks at the DHT for other peers", above=0)
    max_refresh_period: float = setting(30.0, "Most seconds between those looks", above=0)
    default_refresh_period: float = setting(3.0, "Seconds between them while the swarm's pace is unknown", above=0)
    expected_drift_peers: float = setting(3.0, "Peers expected to join in a step; more means earlier looks", least=0)
    expected_drift_rate: float = setting(0.2, "The same, as a share of the swarm; the larger one counts", least=0)
    performance_ema_alpha: float = setting(0.1, "Weight of the newest batch in this peer's speed", above=0, most=1)
    metadata_expiration: float = setting(120.0, "Seconds that a silent peer stays listed in the DHT", least=1)
    reuse_grad_buffers: bool | None = setting(
        None, "Keep the sum of gradients, or local mode's two copies, in host memory; unset means if the device is full"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_refresh_period > self.max_refresh_period:
            raise UsageError("min_refresh_period is above max_refresh_period")
        if self.min_trainers > self.target_group_size:
            raise UsageError("min_trainers is above target_group_size, so no step could be made")

    def batch_or(self, chosen: int) -> int:
        """target_batch_size, or `chosen` if that is auto."""
        return chosen if self.target_batch_size == "auto" else self.target_batch_size

    def resolved(self) -> "CollaborativeArguments":
        """A founder's settings, with the defaults that depend on `sync` filled in."""
        local = self.sync == "local"
        if self.compression == "sparse" and not local:
            raise UsageError("compression: sparse needs sync: local; gradients take none, fp16 or int8")
        if self.target_batch_size == "auto" and not local:
            raise UsageError("target_batch_size: auto needs sync: local; with gradients, give the samples in a step")
        compression = self.compression or ("sparse" if local else "fp16")
        if self.sparse_top_k == "auto" and compression != "sparse":
            raise UsageError(f"sparse_top_k: auto needs sync: local and compression: sparse, not {compression}")
        overlap = local if self.overlap is None else self.overlap
        return self.pick(self.stated() | {"compression": compression, "overlap": overlap})


@dataclass(kw_only=True)
class BasePeerArguments(Settings):
    """Joining and files"""

    initial_peers: list[str] = setting(
        [], "Multiaddrs of peers in the run to join; without any, this peer founds a run", check=multiaddrs.check_peer
    )
    invite: str | None = setting(
        None, "The token that admits this peer to a private run; also read from POTLUCK_INVITE"
    )
    nickname: str | None = setting(
        None, "This peer's name on the dashboard. In a public run, its work is credited to it", check=check_name
    )
    join_file: str | None = setting(
        None, "Write a config that joins this run, with the invite, to this file; a relative path lies in output_dir"
    )
    public: bool = setting(False, "Let anyone who knows an address join, with no invite", RUN)
    experiment_prefix: str = setting("my-model", "The run's name, which starts its DHT keys", RUN)
    model_config_path: str | None = setting(
        "./model.json", "Config of a model to train from scratch: a file or a Hub id"
    )
    tokenizer_path: str | None = setting("./tokenizer", "The tokenizer: a folder, a Hub id, or builtin:bytes")

    output_dir: str = setting("outputs", "The folder for all that this peer writes")
    cache_dir: str | None = setting(
        "./cache", "Indexed data, in output_dir if relative. If stated, it also replaces the Hugging Face cache"
    )
    state_path: str = setting("state.zip", "The backup to resume from and write; a relative path lies in output_dir")
    save_total_limit: int = setting(2, "Backups, and checkpoints on the Hub, to keep, the newest included", least=1)
    identity_path: str | None = setting(
        None, "The libp2p key that fixes this peer's id, made if missing; unset means output_dir/identity.key"
    )
    log_level: Literal["debug", "info", "warning", "error"] | None = setting(
        None, "The least that is shown; debug adds every transition of the protocol. Unset means info for a command"
    )

    client_mode: bool = setting(False, "Accept no incoming connections, as behind a firewall")
    host_maddrs: list[str] = setting(
        ["/ip4/0.0.0.0/tcp/0"],
        "Where to listen; port 0 takes a free port, and the same one next time",
        check=multiaddrs.check_listening,
    )
    announce_maddrs: list[str] = setting(
        [], "Where others should dial this peer, if not where it listens", check=multiaddrs.check_announced
    )
    use_ipfs: bool = setting(False, "Join the public IPFS network, so that an initial peer needs only /p2p/ID")
    authorize: bool = setting(False, "Admit by Hugging Face account: the invite is kept in invite_repo")
    invite_repo: str | None = setting(None, "With authorize: a private or manually gated Hub repository, as OWNER/NAME")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.authorize != bool(self.invite_repo):
            raise UsageError("authorize and invite_repo go together: name the Hub repository that holds the invite")
        if self.authorize and (self.public or self.invite):
            raise UsageError(f"authorize cannot be combined with {'public' if self.public else 'invite'}")
        if bare := [maddr for maddr in self.initial_peers if maddr.startswith("/p2p/") and not self.use_ipfs]:
            raise UsageError(f"initial_peers: multiaddr {bare[0]!r} has no address before its id, which needs use_ipfs")
        if self.client_mode and self.announce_maddrs:
            raise UsageError("announce_maddrs is set, but a peer in client_mode cannot be dialled")
        if not self.client_mode and not self.host_maddrs:
            raise UsageError("host_maddrs is empty: give an address to listen on, or use client_mode")


@dataclass(kw_only=True)
class TrainingPeerArguments(BasePeerArguments):
    """Training peer"""

    statistics_expiration: float = setting(600.0, "Seconds that this peer's metrics stay in the DHT", above=0)
    backup_every_steps: Steps | None = setting(
        None, "Steps, or a ratio of the run, between backups before leaving", above=0
    )
    wait_for_trainers: int = setting(1, "Begin once this many trainers are present, this one included", least=1)


@dataclass(kw_only=True)
class AuxiliaryPeerArguments(BasePeerArguments):
    """Auxiliary peer"""

    refresh_period: float = setting(10.0, "Seconds between gatherings of the trainers' metrics", above=0)
    assist_in_averaging: bool = setting(False, "Take a share of every all-reduce, by bandwidth")
    assist_refresh: float = setting(1.0, "Most seconds between this peer's offers to take part in a round", least=0.01)
    store_checkpoints: bool = setting(False, "Back up at intervals, as well as on leaving")
    save_checkpoint_step_interval: Steps = setting(
        5, "Steps, or a ratio of the run, between those backups, and the least between uploads", above=0
    )
    relay_only: bool = setting(False, "Hold no model: only introduce peers, and relay between those behind NAT")

    dashboard: bool = setting(True, "Serve the dashboard, /metrics and /health")
    dashboard_host: str = setting("127.0.0.1", "Where to serve them; 0.0.0.0 shows them to anyone who can connect")
    dashboard_port: int | None = setting(None, "Their port; unset means 8787, or a free one", least=0, most=65535)
    wandb_project: str | None = setting(None, "The Weights & Biases project to log the swarm's curves to")

    repo_url: str | None = setting(
        None, "The Hub repository to upload checkpoints to, and to resume from: OWNER/NAME or its URL"
    )
    public_repo: bool = setting(False, "Allow a public repository, and make it so if it has to be created")
    keep_all_uploads: bool = setting(False, "Keep every checkpoint on the Hub, and not the newest save_total_limit")
    local_path: str = setting("Repo", "Where uploads are prepared; a relative path lies in output_dir")
    upload_interval: float | None = setting(None, "Fewest seconds between uploads; unset means 600", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.client_mode and (self.assist_in_averaging or self.relay_only):
            flag = "relay_only" if self.relay_only else "assist_in_averaging"
            raise UsageError(f"{flag} needs incoming connections, which client_mode refuses")
        if not self.dashboard and (self.dashboard_port is not None or self.dashboard_host != "127.0.0.1"):
            raise UsageError("dashboard_host or dashboard_port is set, but dashboard is false")
        for name, idle in (
            ("public_repo", self.public_repo),
            ("keep_all_uploads", self.keep_all_uploads),
            ("local_path", self.local_path != "Repo"),
            ("upload_interval", self.upload_interval is not None),
        ):
            if idle and not self.repo_url:
                raise UsageError(f"{name} is for uploads, but repo_url is not set")


@dataclass(kw_only=True)
class UpdateArguments(Settings):
    """The schedule and the clipping of a run. The defaults leave a library user's optimizer as it is."""

    lr_scheduler_type: Decay = setting("constant", "How the learning rate falls after the warm-up", RUN)
    min_lr_ratio: float = setting(0.0, "The share of the full rate to which it falls", RUN, least=0, below=1)
    num_decay_steps: Steps = setting(0.2, "warmup_stable_decay: steps, or a ratio of the run, of decay", RUN, above=0)
    decay_type: DecayShape = setting("cosine", "warmup_stable_decay: the shape of that decay", RUN)
    warmup_steps: Steps = setting(0, "Steps, or a ratio of the run, of warm-up", RUN, least=0, most=MAX_COUNT)
    total_steps: int | None = setting(None, "The step at which the run ends", RUN, least=1, most=MAX_COUNT)
    total_samples: int | None = setting(None, "The run's length in samples instead", RUN, least=1, most=10**18)
    max_grad_norm: float = setting(0.0, "Clip gradients to this norm; 0 turns clipping off", RUN, least=0)
