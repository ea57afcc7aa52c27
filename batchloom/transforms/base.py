"""What the built-in transforms share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar

from batchloom.datasets.sources import plain
from batchloom.opaque import hide_fields
from batchloom.sampling.draws import Draws
from batchloom.transforms.ops import Form, Op

Key = str | int  # a number is a place in a batch that is a tuple


@dataclass(eq=False)
class Transform(ABC):
    """Checks a field and draws parameters for it. It touches no values: a back end does."""

    field: Key | list[Key]

    random: ClassVar[bool] = False  # whether it draws for each sample
    aligned: ClassVar[bool] = False  # whether its fields must agree in height and width to be treated alike

    def __post_init__(self) -> None:
        hide_fields(type(self))
        for argument in fields(self):
            setattr(self, argument.name, plain(getattr(self, argument.name)))
        keys = self.fields
        if not keys or any(type(key) not in (str, int) for key in keys) or len(set(keys)) < len(keys):
            raise self.invalid("field", "a batch key, or a list of different ones")
        self.check()

    def check(self) -> None:  # noqa: B027 - not every transform has arguments
        """Refuse bad arguments."""

    def _repr_without_default(self, name: str) -> str:
        """Programs name runs and caches after a repr, so a further argument shows only where it is set."""
        shown = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        if shown[name] == getattr(type(self), name):
            del shown[name]
        return f"{type(self).__qualname__}({', '.join(f'{key}={value!r}' for key, value in shown.items())})"

    @property
    def fields(self) -> list[Key]:
        return self.field if isinstance(self.field, list) else [self.field]

    @property
    def settles_size(self) -> bool:
        """Whether images of mixed sizes leave it with one size."""
        return False

    @abstractmethod
    def plan(self, key: Key, form: Form, draws: Draws) -> list[Op]:
        """The operations for one field. Each field gets the same `draws`."""

    def invalid(self, argument: str, wanted: str) -> ValueError:
        given = getattr(self, argument)
        return ValueError(f"{type(self).__name__}'s {argument}={given!r:.200} is not valid. Give {wanted}.")

    def unfit(self, key: Key, form: Form, problem: str, sample: int = 0) -> "UnfitSample":
        dtype = str(form.dtype).removeprefix("torch.")
        return UnfitSample(
            f"{self} cannot take {key!r}, a {dtype} sample of shape {form.shape(sample)}: {problem}.", sample
        )

    def __str__(self) -> str:
        return f"{type(self).__name__}({self.field!r})"


class UnfitSample(Exception):
    """A sample that a transform cannot take. Whoever knows where the sample came from reports it."""

    def __init__(self, message: str, sample: int) -> None:
        super().__init__(message)
        self.sample = sample
