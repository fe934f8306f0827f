"""The base of every group of settings: immutable, and strict about unknown keys."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,  # Snakemake and YAML both hand `run=7` over as a number
        use_attribute_docstrings=True,
    )
