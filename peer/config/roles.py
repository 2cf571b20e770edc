"""Which settings each command takes. A flag that would do nothing for a command is refused by it."""

import dataclasses

from potluck.peer.config.arguments import (
    AuxiliaryPeerArguments,
    CollaborativeArguments,
    HFTrainerArguments,
    TrainingPeerArguments,
)
from potluck.peer.config.command_arguments import LocalArguments, PlanArguments
from potluck.peer.config.fields import Settings


def _names(*kinds: type[Settings]) -> set[str]:
    return {field.name for kind in kinds for field in dataclasses.fields(kind)}


_ONLY_TRAINERS = {
    *("do_train", "logging_steps", "performance_ema_alpha", "reuse_grad_buffers"),
    *("num_tpus", "gpu_memory_threshold", "gpu_check_interval", "torch_compile", "use_kernels"),
}
_DATA = {"dataset", "dataset_config_name", "dataset_split", "columns", "encoding", "quoting"}
_MIXTURE = {"dataset_weights"}
_EVALUATION = {"eval_dataset", "eval_dataset_split"}
PRECISION_FLAGS = {"precision", "bf16", "fp16"}
TASK_FLAGS = {
    *("task", "task_file", "labels", "ignore_labels", "problem_type"),
    *("mlm_probability", "seq_length", "eval_fraction"),
}
_SET_BY_LOCAL = {
    "initial_peers",
    "invite",
    "host_maddrs",
    "announce_maddrs",
    "identity_path",
    "wait_for_trainers",
    "do_train",
    "authorize",
    "invite_repo",
    "use_ipfs",
    "nickname",
    "join_file",
    "relay_only",
}
_TO_REACH_A_RUN = {"initial_peers", "invite", "authorize", "invite_repo", "use_ipfs", "output_dir"}
_TO_BE_REACHED = {"host_maddrs", "announce_maddrs", "client_mode"}

PEER_FLAGS = _names(HFTrainerArguments, CollaborativeArguments, TrainingPeerArguments)
AUX_FLAGS = _names(HFTrainerArguments, CollaborativeArguments, AuxiliaryPeerArguments) - _ONLY_TRAINERS
LOCAL_FLAGS = (PEER_FLAGS | AUX_FLAGS | _names(LocalArguments)) - _SET_BY_LOCAL
EVAL_FLAGS = {
    *_DATA,
    *TASK_FLAGS,
    *("model_name_or_path", "max_eval_samples", "pad_to_multiple_of"),
    *PRECISION_FLAGS,
    *("device", "per_device_eval_batch_size"),
}
MERGE_FLAGS = {"model_name_or_path", "task_file"}
INVITE_FLAGS = {"output_dir", "name", "expires"}
REVOKE_FLAGS = {"output_dir", "force"}
ROLLBACK_FLAGS = {"output_dir", "state_path", "force"}
AMENDABLE = {
    *("learning_rate", "lr_scheduler_type", "min_lr_ratio", "num_decay_steps", "decay_type"),
    *("warmup_steps", "total_steps", "total_samples", "target_batch_size", "min_trainers", "detect_divergence"),
}
AMEND_FLAGS = {
    *_MIXTURE,
    *_DATA,
    *AMENDABLE,
    *("output_dir", "from_step", "force", "share_data", "task_file"),
}
STATUS_FLAGS = _TO_REACH_A_RUN | {"json"}
DOCTOR_FLAGS = {
    *_MIXTURE,
    *_TO_REACH_A_RUN,
    *_TO_BE_REACHED,
    *_DATA,
    *PRECISION_FLAGS,
    *("device", "task", "task_file", "model_name_or_path"),
}
RELAY_FLAGS = _TO_REACH_A_RUN | _TO_BE_REACHED | {"relay_only", "identity_path", "join_file", "log_level"}
PLAN_FLAGS = _names(PlanArguments) | {
    *_MIXTURE,
    *_EVALUATION,
    *_DATA,
    *TASK_FLAGS,
    *("json", "model_name_or_path", "model_config_path", "tokenizer_path", "optim", "bandwidth"),
    *PRECISION_FLAGS,
    *("lora_r", "lora_target_modules", "seed", "pad_to_multiple_of", "per_device_train_batch_size"),
    *("total_steps", "total_samples", "num_train_epochs", "target_batch_size", "warmup_steps"),
    *("eval_steps", "logging_steps", "save_steps", "backup_every_steps"),
    *("store_checkpoints", "save_checkpoint_step_interval"),
    *("sync", "compression", "overlap", "sparse_top_k", "outer_momentum", "min_trainers", "target_group_size"),
}
