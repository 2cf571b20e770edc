"""Puts the model, the data and the optimizer together as a peer that trains.

`loop` is what `potluck peer` runs, and `hf_trainer` does the same for a `transformers.Trainer` script. `Workload` holds
a run's model and data, `ForwardBackward` computes the gradients of a batch, and `Exporter` writes the results.
"""
