"""The `model` and `train` sections."""

from aios_ray.job.section import NameOrLocation, Section


class ModelSettings(Section):
    name_or_path: NameOrLocation
    """A name on the Hugging Face Hub, a folder, or an earlier run's model URI."""
    revision: str = "main"
    """The branch, tag or commit on the Hub."""


class TrainSettings(Section):
    pass
