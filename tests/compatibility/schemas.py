"""An OpenAPI document, or the config's JSON Schema, as the facts that `surface.py` compares."""

import json
import re


def forms(schema):
    """What a value may be, such as `null`, `"queued"`, `Run` or `list of string`."""
    if "$ref" in schema:
        return [schema["$ref"].rpartition("/")[2]]
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return [form for choice in choices for form in forms(choice)]
    if "enum" in schema or "const" in schema:
        return [json.dumps(value) for value in schema.get("enum") or [schema["const"]]]
    if schema.get("type") == "array":
        return [f"list of {form}" for form in forms(schema.get("items", {}))]
    if schema.get("type") == "object":
        values = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties"))
        return [f"map of {form}" for form in forms(values if isinstance(values, dict) else {})]
    return [schema.get("type", "anything")]


def reachable(tops, named):
    """The named schemas that `tops` refer to, at any depth."""
    found, pending = {}, list(tops)
    while pending:
        for name in re.findall(r'"\$ref": "#/components/schemas/([^"]+)"', json.dumps(pending.pop())):
            if name not in found:
                found[name] = named[name]
                pending.append(named[name])
    return found


def key_facts(subject, schema):
    for key in schema["properties"]:
        yield f"{subject} {'needs' if key in schema.get('required', ()) else 'takes'} {key}"


def request_facts(name, schema):
    if "properties" not in schema:
        yield from (f"request {name} accepts {form}" for form in forms(schema))
        return
    yield from key_facts(f"request {name}", schema)
    for key, field in schema["properties"].items():
        yield from (f"request {name}.{key} accepts {form}" for form in forms(field))


def reply_facts(name, schema):
    if "properties" not in schema:
        yield from (f"reply {name} gives {form}" for form in forms(schema))
        return
    for key, field in schema["properties"].items():
        yield from (f"reply {name}.{key} gives {form}" for form in forms(field))
        if key not in schema.get("required", ()):
            yield f"reply {name}.{key} gives nothing"
        if schema.get("additionalProperties") is False:
            # The released client refuses any other key here.
            yield f"reply {name} gives {key}"


def route_facts(subject, operation):
    yield f"{subject} named {operation['operationId']}"
    scopes = re.search(r"with the scope (.*)\.$", operation["description"])
    yield from (f"{subject} admits {who}" for who in (scopes[1].split(" or ") if scopes else ["anyone"]))
    for parameter in operation["parameters"]:
        if parameter["in"] != "path":
            name = parameter["name"]
            yield f"{subject} {'needs' if parameter.get('required') else 'takes'} {name}"
            if parameter["in"] == "query":
                yield from (f"{subject}?{name} accepts {form}" for form in forms(parameter["schema"]))
    if body := operation.get("requestBody"):
        yield f"{subject} {'needs' if body.get('required') else 'takes'} body"
        for media, content in body["content"].items():
            yield from (f"{subject} accepts {media} {form}" for form in forms(content["schema"]))
    for status, response in operation["responses"].items():
        for media, content in response.get("content", {}).items():
            yield from (
                f"{subject} answers {status} {media} {form}" for form in forms(content.get("schema", {}))
            )


def api_facts(document):
    named, requests, replies = document["components"]["schemas"], [], [document["components"]["responses"]]
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield from route_facts(f"route {method.upper()}:{path}", operation)
            requests += [operation["parameters"], operation.get("requestBody")]
            replies.append(operation["responses"])
    yield from (f"schema {name} exists" for name in named)
    for name, schema in reachable(requests, named).items():
        yield from request_facts(name, schema)
    for name, schema in reachable(replies, named).items():
        yield from reply_facts(name, schema)


def config_facts(schema, named, path="file"):
    """By each key's path, because the names of the config's classes are private."""
    if "properties" in schema:
        yield from key_facts(f"config {path}", schema)
    for key, field in schema.get("properties", {}).items():
        for form in forms(field):
            containers, _, last = form.rpartition(" ")
            inner = f"{path}.{key}".removeprefix("file.")
            if "properties" in named.get(last, {}):
                yield from config_facts(named[last], named, inner + (".*" if containers else ""))
            elif form != "null":
                for value in forms(named[last]) if last in named else [last]:
                    yield f"config {inner} accepts {f'{containers} {value}'.strip()}"
