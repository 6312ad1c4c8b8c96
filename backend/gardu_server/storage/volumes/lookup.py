"""Finds volumes, for a customer and for a job that is being submitted."""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Select, func, select

from gardu.spec.job import READ_ONLY, JobSpec
from gardu.spec.recipes.base import Place
from gardu_server.core.errors import Invalid, Refusal
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import scoped
from gardu_server.storage.volumes import files, limits
from gardu_server.storage.volumes.models import Space, Volume


class Absent(Refusal):
    STATUS, CODE = 404, "not_found"


class Needs(NamedTuple):
    volumes: list[str]  # As in a spec, with those that its recipe reads.
    ids: list[str]
    region: str | None


def living(org_id: str) -> Select[Volume]:
    return scoped(Volume, org_id).where(Volume.name.is_not(None))


def named(tx: Tx, org_id: str, name: str) -> Volume:
    name = name.strip().lower()
    if found := tx.scalar(living(org_id).filter_by(name=name)):
        return found
    names = filter(None, tx.scalars(living(org_id).with_only_columns(Volume.name)))
    near = difflib.get_close_matches(name[:70], list(names), n=1)
    hint = f"Did you mean '{near[0]}'?" if near else "Make it with 'gardu volume create'."
    raise Absent(f"There is no volume '{name[:70]}'. {hint}")


def needs_of(tx: Tx, org_id: str, spec: JobSpec) -> Needs:
    entries = {entry.removesuffix(READ_ONLY): ("volumes", entry) for entry in spec.volumes}
    places = spec.recipe.places() if spec.recipe else {}
    for option, place in places.items():
        if place.volume:
            entries.setdefault(place.volume, (f"recipe.{option}", place.volume + READ_ONLY))
    found, region = {}, spec.region
    for name, (field, _) in entries.items():
        try:
            found[name] = volume = named(tx, org_id, name)
        except Absent as error:
            raise Invalid(field, f"t{error.detail[1:]}") from None
        if (region := region or volume.region) != volume.region:
            message = f"{name} is in {volume.region} and never leaves it; the job is in {region}"
            raise Invalid(field, message, code="wrong_region")
    for option, place in places.items():
        # With `after`, an earlier job may yet write it.
        if place.volume and not spec.after and not _holds(tx, found[place.volume], place):
            message = f"there is no '{place.path}' in the volume {place.volume}"
            raise Invalid(f"recipe.{option}", message)
    listed = [entry for _, entry in entries.values()]
    return Needs(listed, [volume.id for volume in found.values()], region)


def _holds(tx: Tx, volume: Volume, place: Place) -> bool:
    return bool(tx.scalar(select(files.at(volume, path=place.path).exists())))


def require_usable(tx: Tx, spec: JobSpec, volume_ids: Sequence[str]) -> None:
    """Under the organisation's lock, which deleting a volume takes too."""
    for entry, volume_id in zip(spec.volumes, volume_ids, strict=True):
        volume = tx.get_one(Volume, volume_id, populate_existing=True)
        if volume.name is None:
            raise Invalid("volumes", f"{entry} has just been deleted")
        if not entry.endswith(READ_ONLY):
            space = tx.get_one(Space, volume.space_id)
            limits.require(tx, space, limits.used_bytes(tx, space))


def total_bytes(tx: Tx, volume_ids: Sequence[str], job_ids: Sequence[str]) -> int:
    """Of these volumes, and of these jobs' stored checkpoints."""
    which = Volume.id.in_(volume_ids) | Volume.job_id.in_(job_ids)
    return int(tx.scalar(select(func.sum(Volume.size_bytes)).where(which)) or 0)
