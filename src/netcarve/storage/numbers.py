"""The ranges of the numbers in stored files."""

from typing import Annotated

from msgspec import Meta

Count = Annotated[int, Meta(ge=0)]
PositiveCount = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0)]
PositiveAmount = Annotated[float, Meta(gt=0)]
Fraction = Annotated[float, Meta(ge=0, le=1.001)]  # a sum of weights in float32 may come to just over 1
Threads = Annotated[int, Meta(ge=1, le=4096)]
Classes = Annotated[int, Meta(ge=1, le=10**7)]
Side = Annotated[int, Meta(ge=1, le=2**16)]
InputShape = tuple[Side, Side, Side]
Milliseconds = Annotated[float, Meta(ge=1e-9, le=1e9)]  # of a measurement
