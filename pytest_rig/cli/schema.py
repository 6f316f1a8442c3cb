"""Print the JSON Schema of rigs.toml, for editors."""

from __future__ import annotations

import argparse
import json
from typing import Any, Literal

from pydantic import Field
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from pytest_rig.config.fields import Name
from pytest_rig.config.load import Document
from pytest_rig.config.rig import RigConfig


class RigsToml(Document):
    """pytest-rig's rigs.toml."""

    format: Literal[1] = 1
    rigs: dict[Name, RigConfig] = Field(default_factory=dict)  # type: ignore[assignment]


class _ForToml(GenerateJsonSchema):
    """Makes a schema of what people write in the file, not of the objects that it becomes."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        """Leave null out, since TOML has none."""
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Leave defaults out: they are kept in bytes and seconds, which an editor must not offer."""
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        table = super().model_schema(schema)
        table.pop("required", None)  # `extends` may supply any key
        for key in table["properties"].values():
            if "description" in key:
                key["description"] = " ".join(key["description"].split())
        return table


def schema() -> str:
    """The text of rigs.schema.json."""
    body = RigsToml.model_json_schema(schema_generator=_ForToml)
    return json.dumps({"$schema": _ForToml.schema_dialect, **body, "title": "rigs.toml"}, indent=2) + "\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command takes no options."""


def run(args: argparse.Namespace) -> int:
    print(schema(), end="")
    return 0
