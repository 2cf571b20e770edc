"""What a peer has been asked to do, as far as can be checked without torch."""

from dataclasses import dataclass
from typing import Any, Self

from potluck.peer.checkpoint.folder import Folder
from potluck.peer.config.arguments import BasePeerArguments, CollaborativeArguments, HFTrainerArguments
from potluck.peer.config.schedule import check_one_length
from potluck.peer.data.builtin import STDLIB
from potluck.peer.data.corpus import Corpus
from potluck.peer.errors import UsageError
from potluck.peer.models import export_metadata
from potluck.peer.models.sources import Sources
from potluck.peer.tasks.settings import trainer_arguments


@dataclass(frozen=True)
class PeerConfig:
    """Holds all the settings of `potluck peer` or `potluck aux`, and where they say that the model and the data are."""

    trainer_args: HFTrainerArguments
    collab_args: CollaborativeArguments
    peer_args: BasePeerArguments
    sources: Sources
    corpus: Corpus | None

    @classmethod
    def of(cls, values: dict[str, Any], role: type[BasePeerArguments]) -> Self:
        trainer_args, peer_args = trainer_arguments(values), role.pick(values)
        folder = Folder(peer_args)
        resuming = folder.holds_state()
        founding = not (peer_args.initial_peers or resuming)
        if any(folder.model.glob("*")) and not (resuming and (folder.model / export_metadata.NAME).exists()):
            raise UsageError(f"{folder.model} is not this run's, and would be overwritten: choose another output_dir")
        if founding and not (values.get("operand") or trainer_args.stated() or values.get("model_config_path")):
            if "state_path" in values:
                raise UsageError(f"state_path: {folder.backup} does not exist")
            raise UsageError("name a config to found a run, such as tiny-lm, or join one with --initial_peers")
        sources = Sources.of(trainer_args, peer_args, founding=founding)
        corpus = Corpus.named_by(trainer_args)
        Corpus.for_evaluation(trainer_args)  # its faults are told before the slow imports
        if founding and trainer_args.eval_fraction == 1:
            raise UsageError("eval_fraction is 1, which leaves nothing to train on")
        check_one_length(trainer_args)
        if founding and not corpus:
            raise UsageError(f"dataset is not set: name the data to train on, or {STDLIB}")
        return cls(trainer_args, CollaborativeArguments.pick(values), peer_args, sources, corpus)
