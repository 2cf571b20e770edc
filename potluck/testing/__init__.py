"""The harness that Potluck's tests and benchmarks share. No peer imports it, and it does not need pytest.

`swarm` starts real peers on loopback, `namespaces` gives them hosts and routers of their own, and `faults` makes them
misbehave. `simulator` plays whole runs on a virtual clock, and `runs` builds manifests and histories by hand. These
names may change in any release.
"""
