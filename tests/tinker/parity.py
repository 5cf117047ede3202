"""Records one workflow from our client and from the official SDK, in a form that can be compared."""

import json
from dataclasses import replace
from itertools import groupby, zip_longest

import numpy as np
import zstandard
from google.protobuf.json_format import MessageToDict
from tinker.proto.tinker_public_pb2 import ForwardBackwardRequest

from crucible_hydra.config.schema import ServiceConfig
from crucible_hydra.events import EventStream
from crucible_hydra.tinker.client import open_client
from crucible_hydra.tinker.paths import parse_path
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import AdamParams, Datum, SamplingParams
from tests.tinker.fault_proxy import Proxy
from tests.tinker.helpers import LORA, TokenGate
from tests.tinker.sdk_workflow import ADAM, METADATA, RUN_ID, SAMPLING, SEQUENCES, WEIGHTS

# Every difference that is allowed, beside these two: we add the run id to the session's tags, which the SDK takes
# only from the environment, and we greet the server once per client, where the SDK does so for each session.
ONLY_THE_SDK = {
    "client/dynamic_config": "its flags steer features that we do not use, such as cancelling samples",
    "get_info": "it fetches the base model's name, which we already know",
    "samplers/": "the same, for a sampler",
}
ONLY_OURS = {"/": "the front page tells SkyRL apart; the hosted service is never asked for it"}
GREETING = ("client/config", "auth/token")
COMPARED_HEADERS = ("content-type", "content-encoding", "x-tinker-sampling-backpressure")


def our_workflow(base_url, api_key, model, sdk_version=None):
    def sample(session, checkpoint=None):
        session.create_sampler(checkpoint)
        session.sample([1, 2], SamplingParams(**SAMPLING), num_samples=2).result()

    data = [
        Datum(tokens[:-1], {"target_tokens": tokens[1:], "weights": np.array(WEIGHTS)})
        for tokens in np.array(SEQUENCES, np.int32)
    ]
    events = EventStream(RUN_ID)
    with open_client(base_url, api_key, ServiceConfig(sdk_version=sdk_version)) as client:
        with Session(client, model, LORA, seed=0, user_metadata=METADATA, events=events) as session:
            session.forward_backward(data).result()
            session.forward(data[:1], "cross_entropy", {"number": 0.5, "text": "a"}).result()
            session.optim_step(AdamParams(**ADAM)).result()
            paths = session.save_checkpoint("saved", 3600).result()
            sample(session)
            sample(session, "saved")
        with Session(client, model, state_path=paths.state_path, with_optimizer=True, events=events) as session:
            session.forward(data[:1]).result()
            export = session.export_adapter("files", 3600).result()
        with Session(client, model, None, events=events) as session:
            sample(session)

        client.download_urls(export)
        client.checkpoint_sizes(parse_path(paths.state_path).model_id)
        client.weights_info(paths.state_path)
        client.set_ttl(paths.state_path, 7200)
        client.set_ttl(paths.state_path, None)
        for path in (paths.state_path, paths.sampler_path, export):
            client.delete_checkpoint(path)


def assert_parity(service, model, sdk_workflow, our_workflow=our_workflow):
    theirs, ours = _record(service, model, sdk_workflow), _record(service, model, our_workflow)
    for request in ours:
        if request["route"] == "create_session":
            request["body"]["tags"].remove(RUN_ID)
    theirs = _without(theirs, {name: lambda route, name=name: route.startswith(name) for name in ONLY_THE_SDK})
    ours = _without(ours, {name: name.__eq__ for name in ONLY_OURS})
    for our_request, their_request in zip_longest(_in_order(ours), _in_order(theirs)):
        assert our_request == their_request, f"we sent\n{our_request}\nbut the SDK sent\n{their_request}"
    assert {request["auth"] for request in ours} == {"key", "token"}
    assert sum(request["headers"].get("content-encoding") == "zstd" for request in ours) == 5


def _record(service, model, workflow):
    with Proxy(service.base_url) as proxy:
        proxy.on("forward_backward", _without_loss_config(service))
        gate = TokenGate(proxy, service.api_key, proto_compress_fwdbwd=True, fwdbwd_max_chunk_len=2)
        workflow(proxy.base_url, service.api_key, model)
    credentials = {service.api_key: "key"} | dict.fromkeys(gate.issued, "token")
    # Heartbeats depend on the clock alone.
    calls = [call for call in proxy.calls if call.route != "session_heartbeat"]
    requests = [_describe(call, credentials) for call in calls]

    ids = {}
    for call in calls:
        if call.reply and "json" in call.reply.headers.get("content-type", "") and call.reply.body:
            for name in ("session_id", "model_id", "sampling_session_id"):
                if value := (call.reply.json or {}).get(name):
                    ids.setdefault(value, f"<id {len(ids)}>")
    text = json.dumps(requests)
    for value in sorted(ids, key=len, reverse=True):
        text = text.replace(value, ids[value])
    return _name_polls(json.loads(text), calls)


def _without_loss_config(service):
    """The local service's one loss takes no config, but its encoding is worth comparing."""

    def deliver(call):
        message = ForwardBackwardRequest.FromString(zstandard.decompress(call.body))
        message.ClearField("loss_fn_config")
        message.ClearField("loss_fn_config_v2")
        body = zstandard.compress(message.SerializeToString())
        headers = call.headers | {"content-length": str(len(body))}
        return replace(call, headers=headers, body=body).deliver(service.api_key)

    return deliver


def _describe(call, credentials):
    if call.route == "forward_backward":
        body = MessageToDict(
            ForwardBackwardRequest.FromString(zstandard.decompress(call.body)), preserving_proto_field_name=True
        )
    else:
        body = call.json if call.body else None
    return {
        "method": call.method,
        "route": call.route,
        "body": body,
        "auth": credentials[call.headers["x-api-key"]],
        "headers": {name: call.headers[name] for name in COMPARED_HEADERS if call.body and name in call.headers},
        "wants_protobuf": "protobuf" in call.headers.get("accept", ""),
        "idempotency_key": "x-idempotency-key" in call.headers,
    }


def _name_polls(requests, calls):
    """Files each poll under the request that it asks about, since their number and order depend on timing."""
    polls = {
        call.json["request_id"]: request
        for request, call in zip(requests, calls, strict=True)
        if call.route == "retrieve_future"
    }
    submissions = []
    for request, call in zip(requests, calls, strict=True):
        if call.route != "retrieve_future":
            if b'"request_id"' in call.reply.body:
                request["poll"] = polls[call.reply.json["request_id"]]
                request["poll"]["body"]["request_id"] = "<its id>"
            submissions.append(request)
    return submissions


def _without(requests, differences):
    for name, matches in differences.items():
        kept = [request for request in requests if not matches(request["route"])]
        assert kept != requests, f"{name} is no longer a difference"
        requests = kept
    return requests


def _in_order(requests):
    greetings = {json.dumps(request, sort_keys=True) for request in requests if request["route"] in GREETING}
    rest = [request for request in requests if request["route"] not in GREETING]
    # A batch's later chunks are sent side by side.
    runs = groupby(rest, lambda request: request["route"] == "forward_backward" and request["body"]["seq_id"] in (2, 3))
    ordered = [sorted(run, key=lambda each: each["body"]["seq_id"]) if racing else list(run) for racing, run in runs]
    return sorted(greetings) + [request for run in ordered for request in run]
