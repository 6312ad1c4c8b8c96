"""The options of recipes that put a Hugging Face model to work on a file of rows."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.spec.fields import Count, Name, Note
from gardu.spec.recipes.base import Location, Place, PositiveReal, Recipe

DEBUG = "debug"
ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def read_model(text: str) -> str:
    if text.lower() == DEBUG:
        return DEBUG
    if page := re.fullmatch(r"(https?://)?(huggingface|hf)\.co/(.+?)(/tree/main)?/?", text):
        text = page[3]
    if _HUB_ID.fullmatch(text):
        return text
    if "://" in text or not re.search(r"[:/\\]", text):
        raise ValueError(Message("recipes.not_a_model"))
    place = Place.parse(text)
    return str(place) if place.volume else f"./{place}"


def _rows_file(text: str) -> str:
    if not text.lower().endswith(ROW_SUFFIXES):
        raise ValueError(Message("recipes.not_a_rows_file"))
    return text


RowsFile = Annotated[Location, AfterValidator(_rows_file)]


class ModelRecipe(Recipe):
    model: Annotated[Note, AfterValidator(read_model)] = Field(
        description="A Hugging Face id, ./FOLDER in the code, VOLUME:/FOLDER, or `debug`."
    )
    revision: Name | None = Field(None, description="A branch, tag or commit of a hub model.")
    data: RowsFile | None = Field(
        None, description="A JSONL, Parquet, CSV or text file, in the code or at VOLUME:/path."
    )
    prompt_field: Name | None = Field(None, description="The column that holds the prompt.")
    text_field: Name | None = Field(None, description="The column that holds the text.")
    chat_template: bool = Field(True, description="Put a prompt in the model's chat format.")
    seed: Count = Field(0, description="Fixes everything that is random.")
    fp8: bool = Field(False, description="FP8 matrix products, on GPUs that have them.")
    peak_tflops: PositiveReal | None = Field(
        None, description="One GPU's peak, for MFU. Known for the usual types."
    )
    checkpoint_every_seconds: PositiveReal | None = Field(
        None, description="The time between checkpoints. Left out, Gardu chooses."
    )

    @model_validator(mode="after")
    def _has_something_to_read(self) -> Self:
        if self.data is None and self.model != DEBUG:
            raise FieldError("data", Message("recipes.data_required"))
        if self.revision and not self.hub_model():
            raise FieldError("revision", Message("spec.revision_needs_hub"))
        if self.prompt_field and self.text_field:
            raise FieldError("text_field", Message("spec.replaces", key="prompt_field"))
        return self

    def hub_model(self) -> str | None:
        return self.model if self.model != DEBUG and _HUB_ID.fullmatch(self.model) else None

    def places(self) -> dict[str, Place]:
        is_folder = self.model != DEBUG and not self.hub_model()
        named = {"model": self.model if is_folder else None, "data": self.data}
        return {option: Place.parse(text) for option, text in named.items() if text}
