"""Settings for short runs of the commands, and ways to act on and look into such a run."""

from potluck.peer.checkpoint.archive import Archive
from potluck.peer.optim.packing import read_section
from potluck.testing.swarm import POTLUCK, Peer

from support import tiny

QUICK = {"seq_length": 32, "target_batch_size": 16, "per_device_train_batch_size": 4, "max_eval_samples": 64}
SMALL_COMPRESSOR = {
    "task": "compression",
    "seq_length": 12,
    "window_size": 4,
    "compression_ratios": [2, 4],
    "eval_fraction": 0.2,
    "super_tokenizer_num_hidden_layers": 1,
    "per_device_train_batch_size": 16,
    "per_device_eval_batch_size": 16,
}


def run_of(tmp_path, kind="llama", **settings):
    data = tiny.write_rows(tmp_path / "data.jsonl", tiny.rows(400))
    sizes = {"seq_length": 16, "target_batch_size": 16, "per_device_train_batch_size": 2, "max_eval_samples": 2}
    return tiny.from_scratch(tmp_path / kind, kind) | {"dataset": data, "total_steps": 2} | sizes | settings


def as_founder(founder, *words, status=0, env=None):
    command = [*POTLUCK, *map(str, words), "--output_dir", str(founder.folder)]
    return Peer(command, founder.folder.with_name("admin"), env or {}, warm=True).finish(status).output


def tensors_in(backup, section):
    return read_section(Archive.open(backup).verified(), section)
