"""From files, the Hub or the swarm to records, and the order in which a run reads them. Never imports torch."""
