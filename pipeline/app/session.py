"""The state of one browser tab: its photo, prediction, selected points and output files."""

import secrets
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import DepthcalError
from ..predict import Outputs, Prediction, fit_known_distances, save
from ..predict.known_distances import KnownLength


@dataclass
class Session:
    """One photo. No method runs a model."""

    file_name: str
    original: Prediction
    """The prediction before any known length."""
    prediction: Prediction
    points: list[tuple[int, int]] = field(default_factory=list)
    """Zero, one or two selected (column, row)."""
    known_lengths: list[KnownLength] = field(default_factory=list)
    output_directory: Path | None = None

    def select_point(self, x: float, y: float) -> None:
        """Select the pixel at fractions `x` and `y` of the width and height. A third point starts a new pair."""
        height, width = self.prediction.relative.shape
        if not (0 <= x <= 1 and 0 <= y <= 1):
            raise DepthcalError("The point is outside the photo.")
        point = min(int(x * width), width - 1), min(int(y * height), height - 1)
        self.prediction.get_point(point)
        self.points = [*self.points, point] if len(self.points) == 1 and point not in self.points else [point]

    def apply_known_length(self, metres: float | None) -> None:
        """Rescale the prediction so that the selected segment is `metres` long, replacing any earlier correction."""
        if len(self.points) != 2:
            raise DepthcalError("Select the two ends of the known length first.")
        if metres is None:
            raise DepthcalError("Enter the known length in metres.")
        known_lengths: list[KnownLength] = [(*self.points[0], *self.points[1], metres)]
        self.prediction = fit_known_distances(self.original, lengths=known_lengths)
        self.known_lengths = known_lengths
        self.delete_outputs()

    def reset_scale(self) -> None:
        """Discard the known length."""
        self.prediction, self.known_lengths = self.original, []
        self.delete_outputs()

    def write_outputs(self, parent_directory: Path) -> list[Path]:
        """Return the output files, writing them if necessary. Their directory's random name keeps their URLs secret."""
        if self.output_directory is None:
            directory = parent_directory / secrets.token_hex(16)
            stem = directory / (Path(self.file_name).stem[:40].strip(".") or "photo")
            outputs = Outputs(png=True, ply=True)
            save(self.prediction, stem, outputs, input=self.file_name, known_lengths=self.known_lengths)
            self.output_directory = directory
        return sorted(self.output_directory.glob("[!.]*"))

    def delete_outputs(self) -> None:
        """Delete the output files, if there are any."""
        if self.output_directory:
            shutil.rmtree(self.output_directory, ignore_errors=True)
            self.output_directory = None
