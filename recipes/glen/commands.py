"""`potluck glen index`, `search` and `evaluate`."""

from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import torch

from potluck import UsageError
from potluck.commands import atomically, hash_of, model_folder, printable, reading, table, unused_path
from potluck.recipes.glen import bm25
from potluck.recipes.glen.arguments import EvaluateArguments, IndexArguments, SearchArguments
from potluck.recipes.glen.keywords import ENDED
from potluck.recipes.glen.phase2 import PhaseTwo
from potluck.recipes.glen.search import Index, figures
from potluck.recipes.glen.task import Glen
from potluck.tasks import Exported


class _Entry(msgspec.Struct):
    docid: str
    identifier: list[str]
    weights: list[float]


class _IndexFile(msgspec.Struct):
    format_version: Literal[1]
    model: dict[str, str]  # the hashes of its weights: another checkpoint gives other identifiers
    documents: list[_Entry]


def _opened(args: IndexArguments | SearchArguments | EvaluateArguments, **more: Any) -> tuple[Exported, Glen]:
    given = args.stated() | {"per_device_eval_batch_size": args.per_device_eval_batch_size} | more
    stated = {name: value for name, value in given.items() if value is not None}
    exported = Exported(
        model_folder("infer_dir", args.infer_dir), stated, data=not isinstance(args, SearchArguments), kind=Glen
    )
    if "reranking" in stated and not isinstance(exported.task, PhaseTwo):
        raise UsageError("reranking is for phase 2: no two documents share a keyword identifier")
    return exported, exported.task


def _hashes(folder: Path) -> dict[str, str]:
    return {path.name: hash_of(path) for path in folder.glob("*.safetensors")}


def _read_index(name: str) -> _IndexFile:
    with reading(f"the index {name}"):
        return msgspec.json.decode(Path(name).expanduser().read_bytes(), type=_IndexFile)


@torch.no_grad()
def index(args: IndexArguments) -> None:
    path = unused_path("docid_file_name", args.docid_file_name)
    exported, task = _opened(args)
    with exported:
        task.study(exported.dataset.records(held_out=False), exported.dataset.records(held_out=True))
        built = task.index(exported.model)
    entries = [
        _Entry(docid, task.spelt(built.identifiers[n]), [] if built.weights is None else built.weights[n].tolist())
        for n, docid in enumerate(task.collection.docids)
    ]
    with atomically(path) as file:
        file.write(msgspec.json.encode(_IndexFile(1, _hashes(exported.folder), entries)))
    print(f"{len(entries):,} documents are in {path}; {built.unique_share:.0%} have an identifier of their own")


@torch.no_grad()
def search(args: SearchArguments) -> None:
    saved = _read_index(args.docid_file_name)
    exported, task = _opened(args, num_return_sequences=args.num_return_sequences)
    with exported:
        if saved.model != _hashes(exported.folder):
            raise UsageError(f"{args.docid_file_name} was made with other weights: index again with {args.infer_dir}")
        with reading(f"the index {args.docid_file_name}"):
            rows = [task.tokenizer.convert_tokens_to_ids(entry.identifier) for entry in saved.documents]
            width = max(map(len, rows))
            identifiers = np.array([row + [ENDED] * (width - len(row)) for row in rows], np.int64)
            built = Index(identifiers, np.array([entry.weights for entry in saved.documents], np.float32))
        rankings = task.retrieve(exported.model, built, args.query)
    for query, ranking in zip(args.query, rankings, strict=True):
        found = [(rank, saved.documents[number]) for rank, number in enumerate(ranking, start=1)]
        lines = [f"{rank:>5}  {entry.docid}  [{' '.join(entry.identifier)}]" for rank, entry in found]
        print(*map(printable, [query, *lines]), sep="\n")


@torch.no_grad()
def evaluate(args: EvaluateArguments) -> None:
    path = unused_path("res1_save_path", args.res1_save_path) if args.res1_save_path else None
    depth = args.num_return_sequences
    share = args.eval_fraction or (1 if args.dataset else None)
    exported, task = _opened(args, num_return_sequences=depth, max_eval_samples=1, eval_fraction=share)
    with exported:
        exported.held_out  # noqa: B018 - reads the collection, and refuses one with nothing held out
        collection, built = task.collection, task.index(exported.model)
        texts = {row["docid"]: row["text"] for row in exported.dataset.records(held_out=False) if "text" in row}
        queries = [query for query in collection.queries if query.held_out]
        asked = [query.text for query in queries]
        methods = {
            "GLEN": task.retrieve(exported.model, built, asked),
            "BM25": list(bm25.rankings([texts[docid] for docid in collection.docids], asked, depth)),
        }
    seen = [bool(query.relevant & collection.asked.keys()) for query in queries]
    rows, names = [], []
    for label, kinds in (("all", {True, False}), ("seen", {True}), ("unseen", {False})):
        if (chosen := [n for n in range(len(queries)) if seen[n] in kinds]) and (label == "all" or len(set(seen)) > 1):
            for method, rankings in methods.items():
                found = figures([rankings[n] for n in chosen], [queries[n].relevant for n in chosen], depth)
                rows.append([f"{method}, {label}", str(len(chosen)), *(f"{value:.3f}" for value in found.values())])
                names = list(found)
    print(f"{len(collection.docids):,} documents; {built.unique_share:.0%} have an identifier of their own")
    print("\n".join(table(["Method, documents", "queries", *names], rows)))
    if path:
        with atomically(path) as file:
            for query, ranking in zip(queries, methods["GLEN"], strict=True):
                right, retrieved = ([collection.docids[n] for n in some] for some in (sorted(query.relevant), ranking))
                file.write(
                    msgspec.json.encode({"query": query.text, "relevant": right, "retrieved": retrieved}) + b"\n"
                )
