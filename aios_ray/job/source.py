"""One entry of `data.sources`."""

from typing import Any, Self

from pydantic import Field, model_validator

from aios_ray.job.section import Location, Section


class Source(Section):
    path: Location
    """A file, a directory, a glob or an `s3://` prefix."""
    fraction: float | None = Field(None, gt=0)
    """The share of the usable rows to train on; above 1, rows repeat. Without any amount, all rows once."""
    rows: int | None = Field(None, gt=0)
    """The amount as a number of rows."""
    trained_tokens: int | None = Field(None, gt=0)
    """The amount as a number of trained tokens. Whole rows are taken until it is reached."""
    limit: int | None = Field(None, gt=0)
    """Read only the first N samples."""
    eval_rows: int = Field(0, ge=0)
    """Rows to hold out. They are removed, by content, from the training rows of every source."""

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_amount(self) -> Self:
        given = [name for name in ("fraction", "rows", "trained_tokens") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the amount; keep one")
        return self
