"""Simulated swarms of up to a thousand real nodes, on mixed home links, with members that stay for four hours."""

from report import OURS, THEIRS, forecast

from potluck.testing.simulator.crowds import Crowd

PARAMETERS, STAY_SECONDS, STEP_SECONDS, MEAN_SPEED = 400_000_000, 4 * 3600, 75, 0.625
STEPS = {16: 8, 64: 8, 256: 8, 1000: 4}


def hundreds(report):
    for peers, steps in STEPS.items():
        settings = {"sync": "local", "target_batch_size": int(peers * MEAN_SPEED * STEP_SECONDS)}
        crowd = Crowd(settings | {"target_group_size": 1024}, PARAMETERS, server=True)
        for _ in range(peers - 1):
            crowd.add_volunteer()
        crowd.gather()
        crowd.churn(STAY_SECONDS)
        figures = vars(crowd.measure(steps)).copy()
        records, figures["control_bytes"] = figures.pop("records"), list(figures["control_bytes"])
        report.add(f"{peers} peers", figures | {"exchanges": [record.exchange_seconds for record in records]})
        swarm = {"peers": peers - 1, "clients": 3 * peers // 4, "samples_per_second": MEAN_SPEED, "gpus": True}
        expected = forecast(settings | {"bandwidth": 20}, PARAMETERS, with_aux=True, **swarm)
        report.compare(f"{peers} peers, round", expected.round_seconds, figures["step_seconds"])

    (axes,) = report.axes()
    for index, (label, colour) in enumerate((("sent", OURS), ("received", THEIRS))):
        values = [run["control_bytes"][index] / 1e6 for run in report.runs.values()]
        axes.plot(list(STEPS), values, "o-", color=colour, label=label)
    axes.set(xlabel="Peers", ylabel="MB of the leader's control traffic in a step", ylim=(0, None))
    axes.legend()
