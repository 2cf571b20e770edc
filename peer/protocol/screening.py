"""What a leader does with the offers: it finds the replicas that have drifted, and the work that is to be refused."""

from collections.abc import Callable, Sequence

from potluck.peer.protocol import stalls, validation
from potluck.peer.protocol.drift import find_drifted
from potluck.peer.protocol.history import Record, Work
from potluck.peer.protocol.manifest import OWN_DATA, Run
from potluck.peer.protocol.messages import Offer
from potluck.peer.protocol.offers import OfferCall
from potluck.peer.protocol.quorum import Quorum
from potluck.peer.protocol.reputation import Reputation
from potluck.peer.protocol.stalls import Failure
from potluck.peer.protocol.validation import Finding, Validator


class Screening:
    """Applies the rules of drift.py and validation.py to one round, and notes the results against its members."""

    def __init__(
        self,
        recent: Sequence[Record],
        leader: str,
        run: Run,
        quorum: Quorum,
        reputation: Reputation,
        label: Callable[[str], str],
    ) -> None:
        self._recent = recent
        self._step = recent[-1].step + 1
        self._leader = leader
        self._local = run.rules.sync == "local"
        self._quorum = quorum
        self._slots = quorum.slots
        self._reputation = reputation
        self._label = label
        self.parent_digest: str | None = None
        self.findings: dict[str, Finding] = {}  # of the present attempt

    def order_repairs(self, offers: dict[str, Offer]) -> None:
        if weights := {peer: offer.weights for peer, offer in offers.items()}:
            reference, drifted = find_drifted(weights, self._leader, exact=self._local)
            self.parent_digest = weights[reference].digest
            for peer in drifted:
                self._slots[peer].repair_from = reference

    def validate(self, run: Run, works: dict[str, Work]) -> dict[str, Work]:
        """Returns those that are not refused."""
        data, target = run.data_changes(self._step), run.target_after(self._recent[-1])
        past = [record for record in self._recent[-validation.PAST_STEPS :] if record.data == data]
        own_data = run.at(self._step).settings.get("dataset") in (None, OWN_DATA)  # a script's is unknown
        self.findings, at_work = {}, len(self._quorum.at_work())
        for records, panel in validation.panels(past, works):
            validator = Validator(records, local=self._local, target=target, own_data=own_data)
            self.findings |= validator.judge(panel, self._reputation.refusals, at_work)
        for peer, finding in self.findings.items():
            if finding.refused:
                self._reputation.refuse(peer, finding.offence or "")
                self._slots[peer].refused = works[peer].number
        return {peer: work for peer, work in works.items() if not self.findings[peer].refused}

    def shortfall(self, call: OfferCall, works: dict[str, Work], target: int, trainers: int, now: float) -> Failure:
        """Says why too little was offered, and holds it against those that had reported more."""
        offered = {peer: work.samples for peer, work in works.items()}
        refused = [peer for peer, finding in self.findings.items() if finding.refused]
        drifted = [peer for peer, slot in self._slots.items() if slot.repair_from]
        short = [peer for peer in self._slots if offered.get(peer, 0) < call.counted_on.get(peer, 0)]
        for peer in short:
            self._reputation.note_short_offer(peer)
        causes = [f"{self._label(peer)} made no offer in {now - call.at:.0f} s" for peer in call.missing]
        causes += [f"the weights of {self._label(peer)} have drifted" for peer in drifted]
        if not (causes or refused):
            causes.append("a trainer has left, or offered fewer than it had reported")
        samples = sum(offered.values())
        need = f"it has {samples} of {target} samples, from {len(works)} of at least {trainers} trainers"
        kinds = [(stalls.REFUSED, refused), (stalls.DRIFTED, drifted), (stalls.NO_OFFER, call.missing)]
        kinds += [(stalls.REFUSED, list(self._reputation.refusals.keys() & short)), (stalls.SHORT, short)]
        kind, peers = next((each for each in kinds if each[1]), (stalls.SHORT, []))
        return Failure(f"{need}: {', '.join(causes)}" if causes else need, kind, peers)

    def refusals(self) -> list[str]:
        refused = ((self._label(peer), each.offence) for peer, each in self.findings.items() if each.refused)
        return [f"the work of {label} was left out, since {reason}" for label, reason in refused]
