"""The curves of one attempt on one node, within their limits, and the names that they get."""

import os
import re
from collections import defaultdict

from pydantic import BaseModel

from gardu.curves import LARGEST_STEP, MOST_METRICS, MOST_POINTS, Curve

PROGRESS = ""  # The source of a progress line. That of an event file is its folder.
MOST_TAG_CHARACTERS = 100
_MOST_FOLDER_CHARACTERS = 90
_MOST_HELD_POINTS = 2 * MOST_POINTS  # Thinning after each point would be slow.
# A hundred gradient norms must leave room for an evaluation, which comes later.
_MOST_ORDINARY_METRICS = MOST_METRICS - 16
_RESULT = re.compile("loss|acc|eval|val|test|tokens_per_s", re.IGNORECASE)


class Recording(BaseModel):
    curves: dict[str, dict[str, Curve]] = {}  # By source, and then by tag.
    count: int = 0
    has_left_out: bool = False

    def add(self, source: str, tag: str, step: float, value: float) -> None:
        if abs(step) >= LARGEST_STEP:
            return
        curve = self.curves.get(source, {}).get(tag) or self._admit(source, tag)
        if curve:
            curve.add(step, value)
            if len(curve.points) > _MOST_HELD_POINTS:
                curve.points = curve.thinned(MOST_POINTS).points

    def _admit(self, source: str, tag: str) -> Curve | None:
        is_name = tag.strip() and len(tag) <= MOST_TAG_CHARACTERS and tag.isprintable()
        most = MOST_METRICS if is_name and _RESULT.search(tag) else _MOST_ORDINARY_METRICS
        if not is_name or self.count >= most:
            self.has_left_out = True
            return None
        self.count += 1
        return self.curves.setdefault(source, {}).setdefault(tag, Curve())

    def by_name(self) -> dict[str, Curve]:
        """A run's folder often holds the time or a setting, which differ from job to job.

        So a name has only as much of the folder as tells equal tags apart.
        """
        folders_by_tag = defaultdict(list)
        for source in self.curves.keys() - {PROGRESS}:
            for tag in self.curves[source]:
                folders_by_tag[tag].append(source)
        of_progress = self.curves.get(PROGRESS, {})
        named = dict(of_progress)
        for tag, folders in sorted(folders_by_tag.items()):
            common = os.path.commonpath(folders)
            for folder in sorted(folders):
                prefix = folder.removeprefix(common).strip("/")[-_MOST_FOLDER_CHARACTERS:]
                prefix = prefix or ("tensorboard" if tag in of_progress else "")
                name = f"{prefix}/{tag}" if prefix else tag
                if name in named:
                    name += f" ({len(named)})"
                named[name] = self.curves[folder][tag]
        return {name: curve.thinned(MOST_POINTS) for name, curve in named.items()}
