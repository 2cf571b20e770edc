"""How a manifest says which text its run reads."""

from pathlib import Path

from potluck.peer.errors import UsageError
from potluck.peer.protocol.manifest import OWN_TEXT, SHARED_TEXT, TEXT_PREFIX, Run, Values
from potluck.peer.training.corpus import STDLIB, Corpus

_MOST_SHARED_FILES = 10_000  # each is a line in the manifest, which travels as one message


def describe(corpus: Corpus, share: bool, revision: int) -> tuple[Values, dict[str, bytes]]:
    """The settings for the manifest, and the files that go with them."""
    if corpus.sources == (STDLIB,) or not share:
        return {"dataset": STDLIB if corpus.sources == (STDLIB,) else OWN_TEXT}, {}
    if len(corpus.files) > _MOST_SHARED_FILES:
        raise UsageError(f"share_data takes at most {_MOST_SHARED_FILES} files, and dataset has {len(corpus.files)}")
    texts = {
        f"{TEXT_PREFIX}{revision}-{number:05d}.txt": corpus.read(path).encode()
        for number, path in enumerate(corpus.files)
    }
    if sum(map(len, texts.values())) < 1024:
        raise UsageError("dataset: there is too little text to share, under 1 KiB")
    return {"dataset": SHARED_TEXT, "text_revision": revision}, texts


def corpus_of(settings: Values, names: list[str], folder: Path, own: Corpus | None) -> Corpus | None:
    """`names` are the run's files in `folder`. Nothing else on this machine can be asked for."""
    if settings.get("dataset") == STDLIB:
        return Corpus.find([STDLIB], "utf-8")
    if settings.get("dataset") != SHARED_TEXT:
        return own
    prefix = f"{TEXT_PREFIX}{settings.get('text_revision')}-"
    paths = tuple(folder / name for name in sorted(names) if name.startswith(prefix))
    return Corpus((str(folder / f"{prefix}*.txt"),), paths, "utf-8")


def contradicts(run: Run, folder: Path, own: Corpus) -> bool:
    """Whether a peer's own `dataset` is none of the texts that the run has had."""
    for stage in run.stages:
        corpus = corpus_of(stage, list(run.manifest.files), folder, own) if "dataset" in stage else None
        if corpus == own or (
            corpus
            and len(corpus.files) == len(own.files)
            and all(corpus.read(a) == own.read(b) for a, b in zip(corpus.files, own.files, strict=True))
        ):
            return False
    return True
