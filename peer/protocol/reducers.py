"""Which members of a group reduce the parts of an exchange."""

from collections.abc import Callable, Collection, Mapping, Sequence

from potluck.peer.protocol.messages import Profile

_LEAST_BANDWIDTH, _MOST_BANDWIDTH = 0.1, 1e5  # Mbit/s. Further apart, they make the solver fail
ShareOut = Callable[[tuple[float, ...]], Sequence[float]]  # from bandwidths to shares


def deal_shares(
    group: Mapping[str, Profile], demoted: Collection[str], leader: str, share_out: ShareOut
) -> dict[str, float]:
    """Each member's share of the reducing. It goes to the best kind of member that the group has."""
    able = {peer: profile for peer, profile in group.items() if profile.dialable and peer not in demoted}
    direct = {peer: profile for peer, profile in able.items() if not profile.relayed}
    willing = {peer: profile for peer, profile in direct.items() if profile.trains or profile.assists}
    # One that has no figure yet counts as the slowest: too small a share costs less than too large a one.
    slowest = min((profile.bandwidth for profile in group.values() if profile.bandwidth), default=_LEAST_BANDWIDTH)
    figures = {peer: slowest if profile.bandwidth is None else profile.bandwidth for peer, profile in group.items()}
    for reducers in (willing, direct, able):
        links = tuple(figures[peer] if peer in reducers else 0.0 for peer in group)
        if any(links):
            links = tuple(link and min(max(link, _LEAST_BANDWIDTH), _MOST_BANDWIDTH) for link in links)
            return dict(zip(group, share_out(links), strict=True))
    return {peer: float(peer == leader) for peer in group}  # every member has reached the leader
