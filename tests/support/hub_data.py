"""Data sets on the stand-in for the Hub."""

import datasets
import fsspec


def parquet(records, **features):
    table = datasets.Dataset.from_list(records)
    for column, kind in features.items():
        table = table.cast_column(column, kind)
    with fsspec.open("memory://table", "wb") as file:
        table.to_parquet(file)
    return fsspec.filesystem("memory").cat("table")


def publish(hub, card="", shards=3, rows=200):
    classes = datasets.ClassLabel(names=["even", "odd", "last"])
    hub.public["datasets/lab/data"] = {"README.md": card.encode()} | {
        f"data/train-{shard:05d}-of-{shards:05d}.parquet": parquet(
            [{"Review": str(n), "label": 2 if shard == 2 else n % 2} for n in range(shard * rows, (shard + 1) * rows)],
            label=classes,
        )
        for shard in range(shards)
    }
    return {"dataset": ["lab/data"], "task": "classification", "columns": ["text=review"]}
