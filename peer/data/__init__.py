"""Turns files, Hub data sets or a run's shared data into records, and fixes the order in which a run reads them.

A `Corpus` says where the data is, a `Reader` makes records of its rows, a `DatasetCache` keeps them on disk in stores,
and a `DataOrder` shuffles them. Peers with the same records and seed agree on what is held out and on what lies at each
position. Nothing here imports torch.
"""
