"""Declared ranges for the options that users give to stages and rules."""

from typing import Annotated

from pydantic import ConfigDict, Field, validate_call

checked = validate_call(config=ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True))

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
