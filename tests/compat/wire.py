"""Recorded requests, without the ids that differ from one run to the next."""

import hashlib
import json
import re

import zstandard

from crucible_hydra.tinker import messages

SEQUENCED = ("forward_backward", "optim_step", "save_weights", "save_weights_for_sampler")


def requests_of(calls):
    """The adapters that a run made and loaded, their requests in the service's order, and what it sampled."""
    created, loaded, samples, training, models = [], [], [], {}, {}
    for call in calls:
        if call.route == "create_model":
            created.append({name: call.json[name] for name in ("base_model", "lora_config")})
        elif call.route in SEQUENCED:
            model_id, number, request = _loss_request(call) if call.route == "forward_backward" else _json_request(call)
            training[models.setdefault(model_id, len(models)), number] = request
        elif call.route == "load_weights":
            loaded.append(_without_run_id(call.json["path"].rpartition("/")[2]))
        elif call.route == "asample":
            sample = {name: call.json[name] for name in ("prompt", "sampling_params", "num_samples")}
            samples.append(json.dumps(sample, sort_keys=True))
    return {"created": created, "loaded": loaded, "training": training, "samples": sorted(samples)}


def _loss_request(call):
    body = zstandard.decompress(call.body) if call.headers.get("content-encoding") == "zstd" else call.body
    message = messages.ForwardBackwardRequest.FromString(body)
    model_id, message.model_id = message.model_id, ""
    digest = hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()
    kind = "forward" if message.forward_only else "forward_backward"
    return model_id, message.seq_id, {"type": kind, "sha256": digest}


def _json_request(call):
    body = call.json
    if "path" in body:
        body["path"] = _without_run_id(body["path"])
    return body.pop("model_id"), body["seq_id"], body


def _without_run_id(name):
    return re.sub(r"\b[0-9a-f]{10}\b", "RUN", name)
