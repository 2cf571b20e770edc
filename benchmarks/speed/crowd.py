"""Swarms of 4, 8 and 16 paced peers with 1M parameters, three quarters of them clients."""

from statistics import mean

from report import OURS, THEIRS, forecast
from trial import HOME, PACE, Trial

SIZES = (4, 8, 16)


def _measure(peers, width, rounds):
    settings = {"sync": "local", "target_batch_size": 20 * peers, "bandwidth": HOME[0]}
    with Trial(peers) as trial:
        trial.start("Potluck", {"name": "Matrices", "count": 4, "width": width}, settings, clients=3 * peers // 4)
        return settings, trial.go().measure(rounds)


def crowd(report):
    for peers in SIZES:
        settings, run = _measure(peers, 500, 6)
        dialable, clients = run["received"][: peers // 4], run["received"][peers // 4 :]
        figures = {key: run[key] for key in ("goodput", "round", "fewest_trainers", "failed_rounds")}
        report.add(
            f"{peers} peers",
            figures | {"client_down": mean(clients), "reducer_down": mean(dialable), "leader_down": dialable[0]},
        )
        expected = forecast(settings, 10**6, peers=peers, clients=3 * peers // 4, samples_per_second=1 / PACE)
        report.compare(f"{peers} peers, round", expected.round_seconds, run["round"])
        report.compare(f"{peers} peers, received", expected.received_bytes, mean(run["received"]))
        run = _measure(peers, 4, 4)[1]  # with 64 parameters, all is control traffic
        both = [sent + received for sent, received in zip(run["sent"], run["received"], strict=True)]
        report.add(f"{peers} peers, control", {"member": mean(both[1:]), "leader": both[0]})
    few, many = report.runs["4 peers"], report.runs["16 peers"]
    report.target("goodput of 16", many["goodput"], least=0.85)
    for role in ("client", "reducer"):
        report.target(f"a {role}'s download among 16, over 4", many[f"{role}_down"] / few[f"{role}_down"], most=2)

    for axes, label, suffix, keys in zip(
        report.axes(2),
        ("kB received in a round", "kB of control traffic in a round, in and out"),
        ("", ", control"),
        (("client_down", "reducer_down"), ("member", "leader")),
        strict=True,
    ):
        for key, colour in zip(keys, (OURS, THEIRS), strict=True):
            values = [report.runs[f"{peers} peers{suffix}"][key] / 1e3 for peers in SIZES]
            axes.plot(SIZES, values, "o-", color=colour, label=key.removesuffix("_down"))
        axes.set(xlabel="Peers (paced)", title=label, xticks=SIZES, ylim=(0, None))
        axes.legend()
