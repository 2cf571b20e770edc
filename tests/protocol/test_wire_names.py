"""The names that are signed, sent or stored are those of release 0.1.0, whatever the classes come to be called."""

import ast
import inspect

import msgspec
import pytest
import torch
from hivemind.p2p import ServicerBase

from potluck import HFTrainerArguments
from potluck.peer.errors import RefusedError
from potluck.peer.network.dht import Dht
from potluck.peer.network.service import Service
from potluck.peer.optim import algorithms
from potluck.peer.optim.inner import Inner
from potluck.peer.protocol import messages
from potluck.peer.protocol.signing import verify
from potluck.testing.runs import KEYS, A, make_run, make_step, member

TAGS = {"Heartbeat", "RoundState", "Committed", "NotLeading", "NoPlace", "Status", "Ping", "CatchUpProgress"}
TAGS |= {"AskRoster", "AskSummary", "DialBack", "AskManifest", "AskId", "AskEvidence", "Announce"}
TAGS |= {"WantFile", "WantSnapshot", "WantStep", "WantShard", "AskSnapshots"}


def renamed(kind):
    return type(kind)("Renamed", (kind,), {})


@pytest.mark.parametrize(
    ("purpose", "value"), [("manifest", make_run().manifest), ("record", make_step(member(A, 4)).record)]
)
def test_signatures_keep_their_purposes(purpose, value):
    kind = renamed(type(value))
    signed = KEYS[0].sign_value(kind(*msgspec.structs.astuple(value)))
    assert verify(signed.key, purpose, signed.payload.encode(), signed.signature)
    assert signed == KEYS[0].sign_value(value)
    assert isinstance(signed.open(kind), kind)


def test_messages_keep_their_tags():
    configs = [kind.__struct_config__ for kind in messages.Message.__subclasses__()]
    assert {config.tag_field for config in configs} == {"type"}
    assert {config.tag for config in configs} >= TAGS
    spelt_out = {
        keyword.value.value
        for node in ast.parse(inspect.getsource(messages)).body
        if isinstance(node, ast.ClassDef)
        for keyword in node.keywords
        if keyword.arg == "tag"
    }
    assert spelt_out >= TAGS


def test_the_dht_keeps_its_keys():
    keys = [Dht(None, "run")._key(renamed(kind)) for kind in (messages.Presence, messages.Metrics)]
    assert keys == ["run.presence", "run.metrics"]


def test_calls_and_refusals_keep_their_names():
    assert "._get_handle_name(" in inspect.getsource(ServicerBase.add_p2p_handlers)
    service = renamed(Service)
    service._collect_rpc_handlers()
    names = {service._get_handle_name(None, handler.method_name) for handler in service._rpc_handlers}
    assert names >= {"Service.rpc_ask", "Service.rpc_download", "Service.rpc_upload"}
    assert repr(renamed(RefusedError)("greet first")) == "RefusedError('greet first')"


@pytest.mark.parametrize(("optim", "name"), [("adamw", "AdamW"), ("muon", "MuonWithAdamW"), ("lamb", "Lamb")])
def test_manifests_keep_the_names_of_optimizers(optim, name):
    model = torch.nn.Linear(4, 4)
    founded = Inner(algorithms.from_settings(HFTrainerArguments(optim=optim), model), list(model.parameters()))
    assert founded.spec.name == name
    assert Inner(algorithms.from_spec(founded.spec), list(model.parameters())).spec.name == name
