"""What calibration learned about a model, as a small versioned JSON file."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict


class Profile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: int = 1

    @classmethod
    def load(cls, path: str | Path) -> "Profile":
        return cls.model_validate_json(Path(path).read_bytes())
