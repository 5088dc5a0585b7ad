"""The OpenAPI document, from the route table and its models."""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

import trio
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue
from pydantic_core import core_schema

from pinfold.daemon.http.call import MAX_KEY_CHARACTERS
from pinfold.daemon.http.routes import PUBLIC, Route
from pinfold.daemon.http.streams import EVENT_STREAM, OCTET_STREAM
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.problems import ProblemDocument
from pinfold.protocols.version import VERSION

_PARAMETER = re.compile(r"<(?:(\w+):)?(\w+)>")
_BYTES = {"type": "string", "format": "binary"}
_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A retry with the same key and request gets the first reply, and changes nothing.",
    "schema": {"type": "string", "minLength": 1, "maxLength": MAX_KEY_CHARACTERS},
}
_LAST_EVENT = {
    "name": "Last-Event-ID",
    "in": "header",
    "description": "Resume after this event.",
    "schema": {"type": "string", "pattern": "^[0-9]{1,18}$"},
}


class _Schemas(GenerateJsonSchema):
    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        # A member's tag has a default, for Python. Over HTTP it must be given.
        found = super().tagged_union_schema(schema)
        return (
            found | {"required": [found["discriminator"]["propertyName"]]}
            if "discriminator" in found
            else found
        )


class ApiDocument:
    """The OpenAPI document. It is made on first use, in a thread, since that is slow and seldom needed."""

    def __init__(self, routes: Sequence[Route]) -> None:
        #: The routes are not read until first use, since the route that serves the document is among them.
        self._routes = routes
        self._text: str | None = None
        self._making = trio.Lock()

    async def text(self) -> str:
        async with self._making:
            if self._text is None:
                self._text = json.dumps(await in_thread(document, self._routes))
        return self._text


def document(routes: Sequence[Route]) -> dict[str, Any]:
    models: list[tuple[str, JsonSchemaMode, TypeAdapter[Any]]] = [
        ("problem", "serialization", TypeAdapter(ProblemDocument))
    ]
    for index, route in enumerate(routes):
        if route.body is not None:
            models.append((f"body {index}", "validation", route.body))
        if "query" in route.types:
            models.append((f"query {index}", "validation", TypeAdapter(route.types["query"])))
        if route.download is None:
            models.append((f"reply {index}", "serialization", TypeAdapter(route.reply)))
    for _, _, adapter in models:
        adapter.rebuild()
    # All at once, so that two models of one name are told apart.
    found, shared = TypeAdapter.json_schemas(
        models, ref_template="#/components/schemas/{model}", schema_generator=_Schemas
    )
    schemas, components = {key: schema for (key, _), schema in found.items()}, shared["$defs"]
    paths: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for index, route in enumerate(routes):
        query = schemas.get(f"query {index}")
        fields = components[query["$ref"].rpartition("/")[2]] if query else {}
        operation = _operation(route, fields, schemas.get(f"body {index}"), schemas.get(f"reply {index}"))
        paths[_PARAMETER.sub(r"{\2}", route.path)][route.method.lower()] = operation
    problem = {
        "description": "A refusal, as RFC 9457 has it. `code` is stable, and `detail` gives the cause and the fix.",
        "content": {"application/problem+json": {"schema": schemas["problem"]}},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Pinfold", "version": VERSION, "license": {"name": "Apache-2.0"}},
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": {"Problem": problem},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, query: dict[str, Any], body: Any, reply: Any) -> dict[str, Any]:
    summary, _, description = (inspect.getdoc(route.handler) or "").partition("\n\n")
    parameters: list[dict[str, Any]] = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": {"type": "integer" if kind == "int" else "string"},
        }
        for kind, name in _PARAMETER.findall(route.path)
    ]
    for name, schema in query.get("properties", {}).items():
        # A query has no null: the parameter is left out.
        choices = [choice for choice in schema.get("anyOf", ()) if choice != {"type": "null"}]
        described = {"description": schema["description"]} if "description" in schema else {}
        required = name in query.get("required", ())
        given = choices[0] if len(choices) == 1 else schema
        parameters.append({"name": name, "in": "query", "required": required, "schema": given, **described})
    if route.method == "POST":
        parameters.append(_KEY)
    if route.download == EVENT_STREAM:
        parameters.append(_LAST_EVENT)
    content = {route.download: {}} if route.download else {"application/json": {"schema": reply}}
    scopes = (
        "" if route.scopes == PUBLIC else f"Needs a token with the scope {' or '.join(sorted(route.scopes))}."
    )
    operation = {
        "operationId": route.name,
        "tags": [route.tag],
        "summary": " ".join(summary.split()),
        "description": f"{description}\n\n{scopes}".strip(),
        "security": [] if route.scopes == PUBLIC else [{"token": []}],
        "parameters": parameters,
        "responses": {
            str(route.status): {"description": HTTPStatus(route.status).phrase, "content": content},
            "default": {"$ref": "#/components/responses/Problem"},
        },
    }
    if body or route.upload:
        sent = (
            {kind: {"schema": _BYTES} for kind in (route.upload, OCTET_STREAM)}
            if route.upload
            else {"application/json": {"schema": body}}
        )
        operation["requestBody"] = {"required": True, "content": sent}
    return operation
