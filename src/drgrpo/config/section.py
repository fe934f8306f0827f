"""The base of every group of settings: immutable, and strict about unknown keys."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    # Snakemake and YAML both hand `run=7` over as a number.
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )
